"""All the figures in; the few that `dvc metrics show` prints out."""

import json
from pathlib import Path

from prmflow.core.errors import exit_on_error
from prmflow.core.files import write_text
from prmflow.workspace.folder import Workspace
from prmflow.workspace.results import headline

if __name__ == "__main__":
    with exit_on_error():
        workspace = Workspace(Path.cwd())
        # With no format version, which DVC would show as a figure. prmflow never reads the file.
        write_text(workspace.headline, json.dumps(headline(workspace), indent=2) + "\n")
