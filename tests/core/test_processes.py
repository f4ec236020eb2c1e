import os
import subprocess
import sys
from urllib.request import proxy_bypass

import httpx
import pytest
from requests.utils import should_bypass_proxies

from prmflow.core.processes import quiet_tools
from prmflow.workspace.creation import create_workspace


@pytest.mark.parametrize("given", [{}, {"no_proxy": "intranet"}, {"NO_PROXY": "intranet, other"}, {"NO_PROXY": "*"}])
def test_a_proxy_is_kept_for_all_but_loopback(given, monkeypatch):
    proxy = {"HTTP_PROXY": "http://proxy.invalid:3128", "MLFLOW_TRACKING_URI": "http://me:pw@127.0.1.1:5000"}
    monkeypatch.setattr(os, "environ", proxy | given)
    quiet_tools()
    httpx.Client().close()  # It refuses some spellings of a host.
    expected = dict.fromkeys(["localhost", "127.0.0.1", "127.0.1.1"], True)
    expected |= {"intranet": bool(given), "hub.invalid": "*" in given.values()}
    for host, is_direct in expected.items():
        assert bool(proxy_bypass(f"{host}:80")) == should_bypass_proxies(f"http://{host}:80", None) == is_direct


@pytest.mark.parametrize("scheme", ["socks", "socks5"])
def test_prefects_http_library_makes_a_client_behind_a_socks_proxy(scheme, monkeypatch):
    monkeypatch.setattr(os, "environ", {"all_proxy": f"{scheme}://proxy.invalid:1080/"})
    quiet_tools()
    httpx.Client().close()


BUSY_STAGE = """
import threading, time
from prmflow.stages.entry import run_stage

def prepare(workspace, params):
    def compute():
        time.sleep(1)
        print(flush=True)
        time.sleep(600)

    threading.Thread(target=compute).start()
    raise KeyboardInterrupt

run_stage(prepare)
"""


def test_an_interrupted_stage_whose_model_is_still_busy_ends_in_silence(tmp_path):
    create_workspace(root := tmp_path / "workspace", "demo", [], [])
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", BUSY_STAGE], cwd=root, **pipes) as stage:
        assert stage.stdout.readline()
        stage.terminate()
        assert b"Traceback" not in stage.communicate(timeout=60)[1]
