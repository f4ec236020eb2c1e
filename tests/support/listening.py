"""An ASGI app on a port of loopback, by default a free one, for as long as a block lasts."""

import socket
import threading
from contextlib import contextmanager

import uvicorn


@contextmanager
def listening(app, port=0):
    server = uvicorn.Server(uvicorn.Config(app, log_config=None, timeout_graceful_shutdown=1))
    with socket.create_server(("127.0.0.1", port)) as listener:
        (thread := threading.Thread(target=server.run, args=([listener],))).start()
        try:
            yield f"http://127.0.0.1:{listener.getsockname()[1]}"
        finally:
            server.should_exit = True
            thread.join()
