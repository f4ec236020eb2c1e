import pytest

from compatibility.releases import RELEASES
from support.server import serving


@pytest.fixture(scope="module", params=RELEASES, ids=lambda release: release.folder.name)
def release(request):
    return request.param


@pytest.fixture(scope="module")
def policy():
    with serving("simulated") as server:
        yield server
