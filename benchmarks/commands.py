"""What a user waits for where the model costs next to nothing: each command, route and Python call, in seconds.

The model is tiny, and the policy simulated. Whatever takes an input is timed on a small one, and on one of ten times
the usual size. `--baseline` names the Python of another installation, such as an earlier release's, which is timed on
the first run, an idle run, scoring, listing and promotion. `ratio` is the lowest speed-up among those.
"""

import argparse
import json
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any

import harness
import httpx
import psutil
from aiohttp import web

from prmflow import ProcessReward, RewardModel, token_rewards
from prmflow.core.files import Record
from prmflow.core.problem import Problem
from prmflow.core.processes import free_port, supervised
from prmflow.data.builtin import builtin_problems

sys.path.append(str(harness.CHECKOUT / "tests"))
tiny: Any = import_module("support.tiny")
stand_in: Any = import_module("support.server")

SETTINGS = {
    "prepare.limit.train": 130,
    "prepare.limit.validation": 32,
    "prepare.limit.test": 40,
    "prepare.validation_share": 0.15,
    "prepare.test_share": 0.15,
    "generate.samples.train": 4,
    "generate.samples.validation": 8,
    "generate.samples.test": 8,
    "annotate.budget": 8,
    "annotate.mutation.right_solutions": 0,
    "train.mode": "fine_tune",
    "train.loss": "soft",
    "train.precision": "fp32",
    "train.learning_rate": "3e-3",
    "train.head_learning_rate": "1e-2",
    "search.method": "beam",
    "search.problems": 2,
    "registry.approval": "manual",
}
ROWS, CANDIDATES, STEPS = (2, 10_000), (2, 160), (2, 200)
CHATS = 5000
"""Enough to fill the server's caches of 4,096 texts. It then gets as many again, for the growth of its memory."""
PROBLEMS = builtin_problems(max(ROWS))


class Stopwatch:
    def __init__(self, python: str, root: Path) -> None:
        self.python, self.root, self.seconds = python, root, dict[str, float]()

    def call(self, title: str, work: Callable[[], Any]) -> Any:
        with harness.timed(title) as timing:
            result = work()
        self.seconds[title] = round(timing.seconds, 3)
        return result

    def command(self, title: str, *arguments: object) -> None:
        words = [self.python, "-m", "prmflow", *map(str, arguments)]
        folder = self.root if self.root.exists() else self.root.parent
        result = self.call(title, partial(subprocess.run, words, cwd=folder, capture_output=True))
        harness.require(not result.returncode, f"{title} failed: {result.stderr.decode()[-2000:]}")


class ChatPolicy(stand_in.StandIn):  # type: ignore[misc]
    async def _chat(self, request: web.Request) -> web.Response:
        texts = [reply(random.choice(PROBLEMS)) for _ in range((await request.json()).get("n", 1))]
        choices = [{"finish_reason": "stop", "message": {"role": "assistant", "content": text}} for text in texts]
        return web.json_response({"choices": [each | {"index": index} for index, each in enumerate(choices)]})


def reply(problem: Problem) -> str:
    return "\n".join(problem.extra["steps"])


def write_rows(file: Path, rows: Iterable[Record]) -> Path:
    file.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return file


def solved(count: int) -> list[Record]:
    return [{"problem": each.question, "answer": each.answer, "response": reply(each)} for each in PROBLEMS[:count]]


def time_fixed_costs(watch: Stopwatch, settings: Record) -> None:
    watch.command("init", "init", watch.root, "--preset", "demo")
    write_rows(watch.root / "data/problems.jsonl", solved(600))
    if "gaming" in (watch.root / "params.yaml").read_text():  # A tiny model cannot pass that guard.
        settings = settings | {"registry.guards.gaming": False}
    watch.command("first run", "run", *(f"--set={key}={value}" for key, value in settings.items()))
    watch.command("models promote", "models", "promote", 1)
    watch.command("run after a promotion", "run")
    watch.command("idle run", "run")
    watch.command("models list", "models", "list")
    watch.command("score 2", "score", write_rows(watch.root.parent / "rows.jsonl", solved(2)))


def time_other_commands(watch: Stopwatch) -> None:
    folder = watch.root.parent
    for words in ("--help", "report", "doctor", "gc --dry-run", "models history", "reproduce 1"):
        watch.command(words, *words.split())
    watch.command("models export", "models", "export", folder / "exported")
    watch.command("models compare", "models", "compare", 1, folder / "exported")
    watch.command("solve", "solve", PROBLEMS[0].question)
    for count in ROWS:
        rows = write_rows(folder / "rows.jsonl", solved(count))
        graded = write_rows(folder / "graded.jsonl", ({"gold": row["answer"]} | row for row in solved(count)))
        steps = ({"problem": each.question, "steps": each.extra["steps"]} for each in PROBLEMS[:count])
        labels = write_rows(folder / "labels.jsonl", (row | {"label": n % 2 - 1} for n, row in enumerate(steps)))
        commands: dict[str, list[object]] = {
            "select": ["select", rows, "--to", "sft"],
            "evaluate": ["evaluate", labels],
            "grade": ["grade", graded],
            "data show": ["data", "show", rows],
            "data convert": ["data", "convert", labels, folder / f"{count}.jsonl", "--to", "trl"],
        }
        if count > 2:
            commands |= {"score": ["score", rows], "init --data": ["init", folder / "sized", "--data", labels]}
        for name, arguments in commands.items():
            watch.command(f"{name} {count}", *arguments)


def time_python_calls(watch: Stopwatch) -> None:
    model = watch.call("RewardModel.load", partial(RewardModel.load, watch.root / "outputs/model"))
    question, tokenizer = PROBLEMS[0].question, tiny.tiny_tokenizer()
    for count in STEPS:
        text = "\n".join(each.extra["steps"][0] for each in PROBLEMS[:count])
        scored = watch.call(f"RewardModel.score, {count} steps", partial(model.score, question, text))
        watch.call(f"token_rewards, {count} steps", partial(token_rewards, scored, tokenizer.encode(text), tokenizer))
        turns = [{"role": ("user", "assistant")[n % 2], "content": line} for n, line in enumerate(text.splitlines())]
        watch.call(f"score_messages, {count} messages", partial(model.score_messages, turns))
    for count in ROWS:
        questions, replies = [each.question for each in PROBLEMS[:count]], list(map(reply, PROBLEMS[:count]))
        watch.call(f"score_many {count}", partial(model.score_many, zip(questions, replies, strict=True)))
        reward = partial(ProcessReward(model, answer_weight=0.5), answer=[each.answer for each in PROBLEMS[:count]])
        watch.call(f"ProcessReward {count}", partial(reward, questions, replies))


def time_routes(watch: Stopwatch, policy: str) -> float:
    """Returns the KB by which the server's memory grows with each chat."""
    port, question = free_port(), PROBLEMS[0].question
    options = ["--port", str(port), "--policy-url", f"{policy}/v1", "--precision", "int8"]
    with (
        supervised([watch.python, "-m", "prmflow", "serve", *options], cwd=watch.root, stdout=2) as supervisor,
        httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=600) as client,
    ):

        def start() -> None:
            while supervisor.poll() is None:
                with suppress(httpx.TransportError):
                    client.get("/health")
                    return
                time.sleep(0.05)

        def post(route: str, **body: Any) -> None:
            client.post(f"/v1/{route}", json=body).raise_for_status()

        def chat(problem: Problem) -> None:
            post("chat/completions", model="simulated", messages=[{"role": "user", "content": problem.question}])

        def memory_after(problems: Iterable[Problem]) -> int:
            for problem in problems:
                chat(problem)
            return int(psutil.Process(supervisor.pid).children()[0].memory_info().rss)

        watch.call("serve, until it answers", start)
        for count in STEPS:
            steps = [each.extra["steps"][0] for each in PROBLEMS[:count]]
            watch.call(f"/v1/score, {count} steps", partial(post, "score", problem=question, steps=steps))
        for count in CANDIDATES:
            replies = list(map(reply, PROBLEMS[:count]))
            bodies: dict[str, Record] = {
                "rerank": {"problem": question, "candidates": replies},
                "probabilities": {"solutions": [{"problem": question, "steps": each.splitlines()} for each in replies]},
                "reward": {"query": [question + each for each in replies], "prompts": [question] * count},
            }
            for route, body in bodies.items():
                watch.call(f"/v1/{route} {count}", partial(post, route, **body))
        watch.call("/v1/chat/completions", partial(chat, PROBLEMS[0]))
        settled = memory_after(PROBLEMS[:CHATS])
        return (memory_after(PROBLEMS[CHATS : 2 * CHATS]) - settled) / CHATS / 1000


def compare(arguments: argparse.Namespace) -> Record:
    with tempfile.TemporaryDirectory() as scratch, stand_in.serving("simulated", ChatPolicy) as policy:
        model = tiny.tiny_language_model(initializer_range=0.05, max_position_embeddings=8192)
        model.save_pretrained(backbone := Path(scratch) / "backbone")
        tiny.tiny_tokenizer().save_pretrained(backbone)
        settings = SETTINGS | {"policy.model": "simulated", "runtime.urls": [policy.url], "train.backbone": backbone}
        time_fixed_costs(ours := Stopwatch(sys.executable, Path(scratch) / "workspace"), settings)
        figures: Record = {"prmflow": ours.seconds, "ratio": None}
        if arguments.baseline:
            time_fixed_costs(theirs := Stopwatch(arguments.baseline, Path(scratch) / "baseline"), settings)
            ratios = {title: round(seconds / ours.seconds[title], 2) for title, seconds in theirs.seconds.items()}
            figures |= {"baseline": theirs.seconds, "ratios": ratios, "ratio": min(ratios.values())}
        time_other_commands(ours)
        time_python_calls(ours)
        return figures | {"server_kb_per_chat": time_routes(ours, policy.url)}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--baseline", metavar="PYTHON")
    harness.run(parser, compare)
