"""DVC's side of a workspace: dvc.yaml, dvc.lock, the cache and the remote."""
