"""Real servers on loopback, each for the length of a block."""

import os
import shutil
import subprocess
import sys
from contextlib import contextmanager, suppress
from urllib.request import urlopen

import pytest

from prmflow.core.processes import child_environment, free_port, supervised
from support.waiting import wait_for

# PostgreSQL refuses to run as root.
AS_A_USER = ["bwrap", "--dev-bind", "/", "/", "--unshare-user", "--uid", "1000"] * (os.geteuid() == 0)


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
