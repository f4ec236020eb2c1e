import os
import shutil
from pathlib import Path

import pytest

from prmflow.core.processes import collect_garbage_rarely, quiet_tools

STARTED_IN = Path.cwd()
LONG_FILES = (
    # `make test`
    "test_first_run.py",
    "test_training.py",
    "test_gpus.py",
    "test_report.py",
    # `make test-flows`
    "test_interruptions.py",
    "test_retraining.py",
    "test_schedule_failures.py",
    "test_released_workspace.py",
    "test_scheduling.py",
    "test_private_data.py",
    "test_tutorial.py",
    "test_dependencies.py",
    "test_killed_run.py",
    "test_memory.py",
    "test_checkpoints.py",
    # `make test-presets`
    "test_report_on_logs.py",
)
"""These start first, so that the two workers end together. While one makes `first_run`, the other does not need it."""

FLOWS = ("test_retraining.py", "test_dependencies.py", "test_memory.py", "test_checkpoints.py")
"""These start process after process, which `make test` has no time for."""

collect_ignore = ["trainers"]
"""It imports packages that only `make test-trainers` has, which names it."""

quiet_tools()
collect_garbage_rarely()
# Only the tests against a real vLLM download a model, or have one large enough to gain from threads.
if "PRMFLOW_TEST_VLLM" not in os.environ:
    os.environ.update(HF_HUB_OFFLINE="1", OMP_NUM_THREADS="1")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if item.path.name in FLOWS and not item.get_closest_marker("operations"):
            item.add_marker(pytest.mark.flows)
    place = {name: number for number, name in enumerate(LONG_FILES)}
    items.sort(key=lambda item: place.get(item.path.name, len(place)))


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs a CUDA device")


@pytest.fixture(scope="session", autouse=True)
def own_environment(tmp_path_factory):
    """No test reaches the user's servers or DVC's system-wide state."""
    with pytest.MonkeyPatch.context() as patch:
        for name in ("MLFLOW_TRACKING_URI", "PREFECT_API_URL", "PREFECT_HOME", "PREFECT_PROFILE"):
            patch.delenv(name, raising=False)
        patch.chdir(tmp_path_factory.mktemp("cwd"))  # The checkout is a workspace, with a models.lock of its own.
        patch.setenv("DVC_SITE_CACHE_DIR", str(tmp_path_factory.mktemp("dvc-site")))
        yield


@pytest.fixture(scope="session")
def public_data():
    if not os.environ.get("PRMFLOW_TEST_DATA"):
        pytest.skip("PRMFLOW_TEST_DATA does not name a folder of public data sets")
    return STARTED_IN / os.environ["PRMFLOW_TEST_DATA"]


@pytest.fixture(scope="session")
def bubblewrap():
    if shutil.which("bwrap") is None:
        pytest.skip("bubblewrap is not installed")


@pytest.fixture(scope="session")
def sandbox(bubblewrap):
    from prmflow.config.data_stages import CodeParams
    from prmflow.domains.code.sandbox import Sandbox

    return Sandbox(CodeParams())


@pytest.fixture(scope="session")
def tokenizer():
    from support.tiny import tiny_tokenizer

    return tiny_tokenizer()


@pytest.fixture(scope="session")
def backbone(tmp_path_factory, tokenizer):
    """A folder with a tiny, untrained language model."""
    from support.tiny import tiny_language_model

    folder = tmp_path_factory.mktemp("backbone")
    tiny_language_model(initializer_range=0.05).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)


@pytest.fixture(scope="session")
def wide(tmp_path_factory, tokenizer):
    """A backbone to freeze. Random features tell one word from the rest only if there are enough of them."""
    from support.tiny import tiny_language_model

    folder = tmp_path_factory.mktemp("wide")
    tiny_language_model(hidden_size=256, initializer_range=0.02).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)


@pytest.fixture(scope="session")
def first_run(tmp_path_factory, backbone, worker_id):
    from support.first_run import run_once
    from support.server import serving

    own = tmp_path_factory.getbasetemp()
    with serving("simulated") as server:
        yield run_once(own if worker_id == "master" else own.parent, backbone, server)
