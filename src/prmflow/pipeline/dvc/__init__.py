"""DVC's part in a workspace: stages, dependencies, the cache and remotes."""
