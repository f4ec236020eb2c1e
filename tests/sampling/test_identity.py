"""What samples are stored under. The identities here are those that releases wrote, and never change."""

import asyncio

import pytest

from prmflow.config.data_stages import JudgeParams, PolicyParams
from prmflow.config.params import Params
from prmflow.core.concurrency import RequestLimits
from prmflow.sampling.judge import ChatJudge, judge_identity, reply_identities
from prmflow.sampling.sampler import policy_identity
from prmflow.workspace.needs import journals_in_use
from support.scripted import PROBLEM, Scripted

SMOL = "HuggingFaceTB/SmolLM2-360M-Instruct"
FIRST_DEFAULTS = {
    "model": SMOL,
    "revision": "main",
    "prompt": "few_shot",
    "instruction": None,
    "steps": "line",
    "step_pattern": r"(?m)^[^\w\n]*Step \d+",
    "thinking": "scored",
    "temperature": 0.7,
    "top_p": 1.0,
    "max_tokens": 128,
    "seed": 0,
    "thought_prompt": "Each Thought says in words what to find next.",
    "expression_prompt": "Each Math line carries out the Thought before it.",
    "expression_temperature": 0.7,
}
ALL_CHANGED = {
    "model": "m",
    "revision": "r",
    "prompt": "chat",
    "instruction": "Go.",
    "steps": "pattern",
    "step_pattern": "x",
    "thinking": "hidden",
    "temperature": 1,
    "top_p": 0.9,
    "max_tokens": 96,
    "seed": 3,
    "thought_prompt": "t",
    "expression_prompt": "e",
    "expression_temperature": 0.2,
}


class OtherDefaults(PolicyParams):
    temperature: float = 0.5
    max_tokens: int = 96


@pytest.mark.parametrize("section", [PolicyParams, OtherDefaults])
@pytest.mark.parametrize(
    ("changes", "domain", "identity"),
    [
        ({}, "math", f"{SMOL}@main#4c5c3c305e60"),
        ({}, "code", f"{SMOL}@main#2ada720cb8f9"),
        ({}, "units:Units", f"{SMOL}@main#3524884a081d"),
        ({"max_tokens": 96}, "math", f"{SMOL}@main#b80e4dcbae7c"),
        ({"temperature": 0.5, "max_tokens": 192}, "code", f"{SMOL}@main#353bef7a0b75"),
        ({"temperature": 0, "expression_temperature": 0}, "math", f"{SMOL}@main#73b57fba3ef5"),
        (ALL_CHANGED, "math", "m@r#34b08c66bc9c"),
    ],
)
def test_settings_keep_their_identity_whatever_the_defaults_are(section, changes, domain, identity):
    assert policy_identity(section(**FIRST_DEFAULTS | changes), domain) == identity


def test_a_judges_verdicts_keep_their_identity():
    judge = JudgeParams(model="j", revision="main", max_tokens=1024)
    assert judge_identity(judge) == "j@main#0756782a64bd"
    assert reply_identities(judge) == ["j@main#55209558f5b2", "j@main#789707b82baa"]


def test_all_that_a_run_stores_counts_as_in_use(tmp_path):
    params = Params(annotate={"judge": {"model": "j"}}, search={"temperature": 0.2})

    async def work(sampler):
        await sampler.sample(PROBLEM, (), range(1))
        await ChatJudge(Scripted(), params.annotate.judge, tmp_path, RequestLimits()).first_error(PROBLEM, ("4",))

    asyncio.run(Scripted().run(work, params, tmp_path))
    Scripted().sample(store=tmp_path, temperature=0.2)
    stored = {folder.name for folder in tmp_path.iterdir()}
    assert len(stored) == 3
    assert stored <= journals_in_use(params)
