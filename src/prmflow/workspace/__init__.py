"""The folder that a user works in: making it, checking it, and running DVC and Prefect there."""
