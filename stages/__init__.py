"""One module per DVC stage: read, call, write."""

import sys

from prmflow.core.fork_server import hand_over
from prmflow.core.processes import quiet_tools

quiet_tools()
# Before the stage's own imports, which a fork has behind it.
if sys.argv[:1] == ["-m"] and sys.orig_argv[1] == "-m" and sys.orig_argv[2].startswith("prmflow.stages."):
    hand_over(sys.orig_argv[1:])
