"""Real servers on loopback, each for the length of a block."""

import os
import shutil
import subprocess
import sys
from contextlib import contextmanager, suppress
from urllib.request import urlopen

import httpx
import pytest
from aiohttp import web

from prmflow.core.processes import child_environment, free_port, supervised
from support.server import StandIn, serving
from support.waiting import wait_for

# PostgreSQL refuses to run as root.
AS_A_USER = ["bwrap", "--dev-bind", "/", "/", "--unshare-user", "--uid", "1000"] * (os.geteuid() == 0)
SAVE_BLOCK = """\
import sys
from prefect.blocks.notifications import CustomWebhookNotificationBlock

body = {"subject": "{{subject}}", "body": "{{body}}"}
CustomWebhookNotificationBlock(name="team", url=sys.argv[1], json_data=body).save("team")
"""


def answers(url):
    with suppress(OSError), urlopen(url, timeout=5) as response:
        return response.status == 200
    return False


@contextmanager
def running(command, log, is_ready, env=None, cwd=None):
    if shutil.which(command[0], path=child_environment()["PATH"]) is None:
        pytest.skip(f"{command[0]} is not installed; `make test-operations` installs it")
    options = {"env": child_environment() | (env or {}), "cwd": cwd, "stderr": subprocess.STDOUT}
    with log.open("wb") as output, supervised(list(map(str, command)), stdout=output, **options) as process:
        wait_for(lambda: process.poll() is not None or is_ready(), pause=0.3)
        assert process.poll() is None, log.read_text()
        yield process


@contextmanager
def postgres(folder):
    if shutil.which("initdb") is None:
        pytest.skip("PostgreSQL is not installed; `make test-operations` installs it")
    data, port = folder / "postgres", str(free_port())
    subprocess.run([*AS_A_USER, "initdb", "--auth=trust", "--username=team", data], check=True, capture_output=True)
    command = [*AS_A_USER, "postgres", "-D", data, "-h", "127.0.0.1", "-p", port, "-k", ""]
    ready = ["pg_isready", "--quiet", "-h", "127.0.0.1", "-p", port, "-U", "team"]
    with running(command, folder / "postgres.log", lambda: subprocess.run(ready).returncode == 0):
        yield f"postgresql+psycopg2://team@127.0.0.1:{port}/postgres"


@contextmanager
def mlflow_server(folder, database):
    url = f"http://127.0.0.1:{free_port()}"
    command = ["mlflow", "server", "--backend-store-uri", database, "--artifacts-destination", folder / "artifacts"]
    command += ["--host", "127.0.0.1", "--port", url.rpartition(":")[2], "--workers", "1"]
    env = {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}
    with running(command, folder / "mlflow.log", lambda: answers(f"{url}/health"), env):
        yield url


@contextmanager
def s3_server(folder, user, password):
    """With one bucket, `outputs`."""
    address = f"127.0.0.1:{free_port()}"
    (folder / "s3/outputs").mkdir(parents=True)
    command = ["minio", "server", folder / "s3", "--address", address, "--certs-dir", folder / "certs"]
    env = {"MINIO_ROOT_USER": user, "MINIO_ROOT_PASSWORD": password, "MINIO_BROWSER": "off", "MINIO_UPDATE": "off"}
    with running(command, folder / "s3.log", lambda: answers(f"http://{address}/minio/health/cluster"), env):
        yield f"http://{address}"


@contextmanager
def prefect_server(folder):
    """Yields the variables that lead to it."""
    port = free_port()
    env = {"PREFECT_HOME": str(folder / "prefect"), "PREFECT_API_URL": f"http://127.0.0.1:{port}/api"}
    command = [sys.executable, "-m", "prefect", "server", "start", "--no-ui", "--host", "127.0.0.1", "--port", port]
    with running(command, folder / "prefect.log", lambda: answers(f"{env['PREFECT_API_URL']}/health"), env):
        yield env


def runs(api, *states):
    wanted = {"flow_runs": {"state": {"type": {"any_": states}}}, "sort": "START_TIME_ASC"}
    return httpx.post(f"{api}/flow_runs/filter", json=wanted, timeout=60).json()


def ended_runs(api):
    return runs(api, "COMPLETED", "FAILED", "CRASHED", "CANCELLED")


class Inbox(StandIn):
    """Where the block that `save_block` saves sends its notifications."""

    def app(self):
        async def receive(request):
            self.requests.append(await request.json())
            return web.Response()

        app = web.Application()
        app.router.add_post("/", receive)
        return app

    def subjects(self):
        return [message["subject"].partition(": ")[2] for message in self.requests]


def save_block(api, inbox, folder):
    """As custom-webhook/team."""
    env = os.environ | {"PREFECT_API_URL": api, "PREFECT_HOME": str(folder / "client")}
    subprocess.run([sys.executable, "-c", SAVE_BLOCK, inbox.url], env=env, check=True)


class _Proxy(StandIn):
    def app(self):
        @web.middleware
        async def refuse(request, handler):
            self.requests.append(f"{request.method} {request.raw_path}")
            return web.Response(status=503)

        return web.Application(middlewares=[refuse])


@contextmanager
def proxy():
    """One that forwards nothing. Yields the variables that lead to it, and the list of its requests."""
    with serving("", _Proxy) as server:
        yield {"http_proxy": server.url, "https_proxy": server.url, "no_proxy": "", "NO_PROXY": ""}, server.requests
