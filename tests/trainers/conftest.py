import re
import shlex

import pytest

from compatibility.serving import served
from prmflow import ProcessReward
from support import TESTS
from support.agents import ASKED
from support.reward_models import save_random


@pytest.fixture(scope="session")
def folder(tmp_path_factory, tokenizer):
    return save_random(tmp_path_factory.mktemp("model"), tokenizer, context=2048)


@pytest.fixture(scope="session")
def expected(folder):
    """The reward of a completion that is given as messages, under the guide's settings."""
    reward = ProcessReward(folder, answer_weight=0.5)
    return lambda completion: pytest.approx(reward([ASKED], [completion], answer=["5"])[0], abs=1e-5)


@pytest.fixture(scope="session")
def flags_in_guide(folder, tmp_path_factory):
    """The flags under a heading of the guide, with a running server in place of the one that they name."""
    guide, root = (TESTS.parent / "docs/guides/rl.md").read_text(), tmp_path_factory.mktemp("server")
    with served(root, root / "log", "--model", folder) as url:

        def under(heading):
            block = re.search(rf"^## {heading}\n.*?^```sh\n(.*?)^```", guide, re.DOTALL | re.MULTILINE)[1]
            return shlex.split(block.replace("\\\n", "").replace("http://127.0.0.1:8000", url))

        yield under
