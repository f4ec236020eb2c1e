"""Running a program against its tests, in a sandbox."""
