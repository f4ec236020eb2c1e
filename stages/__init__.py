"""One module per DVC stage: read, call, write."""

from prmflow.core.processes import quiet_tools

quiet_tools()
