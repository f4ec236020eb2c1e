"""Step labels in public formats. Each record is read into a tree, and written from one."""
