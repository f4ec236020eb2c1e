from pathlib import Path

import pytest

from support.server import serving


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if Path(__file__).parent in item.path.parents:
            item.add_marker(pytest.mark.operations)


@pytest.fixture(scope="module")
def policy():
    with serving("simulated") as server:
        yield server
