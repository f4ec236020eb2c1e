"""A run that is killed twenty times, in every stage."""

import json
import os
import random
import signal
import time

from prmflow.domains.prompt import seed_of
from support.commands import prmflow
from support.first_run import versions
from support.server import serving
from support.small import family, small_workspace, started
from support.waiting import has_ended, wait_for

SETTINGS = {"runtime__concurrency": 4, "runtime__checkpoint_seconds": 0.5, "search__method": "beam"}
PHASES = {
    "start": ("Starting the flow", 2),
    "prepare": ("Starting prepare", 1),
    "generate@train": ("Starting generate@train", 2),
    "annotate": ("Starting annotate", 2),
    "generate@validation": ("Starting generate@validation", 1),
    "train": ("Starting train", 3),
    "generate@test": ("Starting generate@test", 1),
    "generate@extra": ("Starting generate@extra", 1),
    "evaluate": ("Starting evaluate", 1),
    "search": ("Starting search", 1),
    "register": ("Registering", 3),
    "promote": ("Putting version", 2),
}
"""In the order of a run that fine-tunes: what it prints as each begins, and how often it is killed there."""


def phase_of(log):
    text = log.read_text()
    return max(PHASES, key=lambda name: text.rfind(PHASES[name][0]))


def journalled(workspace):
    """Each stored rollout by its seed, which is what the server sees of it."""
    rollouts = []
    for file in workspace.journals.glob("*/*/*.jsonl"):
        for row in map(json.loads, file.read_text().split("\n")[1:-1]):
            rollouts.append((seed_of(0, file.stem, row["start"], row["one_step"]) + row["visit"], row["steps"]))
    return sorted(rollouts)


def seeds(requests):
    return {request["seed"] + index for request in requests for index in range(request["n"])}


def timed_phases(workspace, log, policy):
    """An unbroken run: the seconds and the requests of each phase."""
    begun = {}
    with started("run", cwd=workspace.root, log=log) as run:
        while run.poll() is None:
            begun.setdefault(phase_of(log), (time.monotonic(), len(policy.requests)))
            time.sleep(0.02)
    assert run.returncode == 0, log.read_text()
    ends = [*list(begun.values())[1:], (time.monotonic(), len(policy.requests))]
    return {
        name: (end[0] - start[0], end[1] - start[1]) for (name, start), end in zip(begun.items(), ends, strict=True)
    }


def test_twenty_kills_lose_and_repeat_nothing(tmp_path, backbone):
    rng, log = random.Random(os.environ.get("PRMFLOW_TEST_SEED", "0")), tmp_path / "log"
    with serving("simulated") as policy:
        policy.delay = 0.03
        unbroken, broken = (small_workspace(tmp_path / name, backbone, policy, **SETTINGS) for name in "ab")
        lengths, killed_in, printed, stored_at = timed_phases(unbroken, log, policy), [], "", []

        def steps_saved():
            files = broken.checkpoints.glob("*/*/state.json")
            return max((len(json.loads(file.read_text())["losses"]) for file in files), default=0)

        for phase, (_, kills) in PHASES.items():
            for kill in range(kills):
                (seconds, requests), share = lengths[phase], rng.uniform(0.05, 0.8)
                with started("run", cwd=broken.root, log=log) as run:
                    wait_for(
                        lambda phase=phase: list(PHASES).index(phase_of(log)) >= list(PHASES).index(phase), pause=0.01
                    )
                    # Where work is resumed, the moment is counted in work: most of such a stage's time is its start.
                    measure, amount = time.monotonic, share * (seconds - 1)  # A stage with no work is over sooner.
                    if requests:
                        measure, amount = lambda: len(policy.requests), share * requests / kills
                    elif phase == "train" and kill:
                        measure, amount = steps_saved, share * 60
                    goal = measure() + amount
                    wait_for(
                        lambda m=measure, goal=goal, phase=phase: m() >= goal or phase_of(log) != phase, pause=0.01
                    )
                    others = family(run)
                    # Its whole group, as a power cut would; or it alone, as the kernel does when memory runs out.
                    (os.killpg if len(killed_in) % 2 else os.kill)(run.pid, signal.SIGKILL)
                    assert run.wait() == -signal.SIGKILL, log.read_text()
                wait_for(lambda others=others: all(map(has_ended, others)))
                killed_in.append(phase_of(log))
                printed += log.read_text()
                stored_at.append((len(policy.requests), {seed for seed, _ in journalled(broken)}))
        printed += prmflow("run", cwd=broken.root).stderr

    print("killed in", killed_in)
    assert (len(killed_in), set(killed_in)) == (20, set(PHASES))
    assert "train: resuming after step" in printed
    assert not any(stored & seeds(policy.requests[count:]) for count, stored in stored_at)
    assert journalled(broken) == journalled(unbroken)
    for path in ("outputs/labels.jsonl", "outputs/model/model.safetensors", "metrics/plots/loss.json", "dvc.lock"):
        assert (broken.root / path).read_bytes() == (unbroken.root / path).read_bytes()
    assert versions(broken.root) == {1: ["challenger", "champion"]}
    assert not [*broken.root.rglob("*.draft"), *broken.checkpoints.glob("*")]
