"""`prmflow serve` in the background."""

import socket
from contextlib import contextmanager

from support.services import answers
from support.small import started
from support.waiting import wait_for


@contextmanager
def served(root, log, *options):
    """Yields the URL once the server is healthy."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    with started("serve", "--port", port, *options, cwd=root, log=log) as server:
        url = f"http://127.0.0.1:{port}"
        wait_for(lambda: server.poll() is not None or answers(f"{url}/health"), pause=0.2)
        assert server.poll() is None, log.read_text()
        yield url
