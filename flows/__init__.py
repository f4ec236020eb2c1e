"""Prefect flows: order and policy, no algorithms."""

from prmflow.core.processes import quiet_tools

quiet_tools()
