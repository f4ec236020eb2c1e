"""Annotators: the methods that grow a problem's tree and label its steps."""
