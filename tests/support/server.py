"""A stand-in for `vllm serve` that answers the built-in problems with the simulated policy."""

import argparse
import asyncio
import random
import re
import sys
import threading
from contextlib import contextmanager
from pathlib import Path

from aiohttp import web

sys.path.insert(0, str(Path(__file__).parents[1]))

from prmflow.data.builtin import builtin_problems, written_problems
from support.simulated import MISTAKE, continue_solution, planted_error


class StandIn:
    def __init__(self, model, error_rate=0.3):
        self.model, self.error_rate = model, error_rate
        self.requests, self.keys = [], []
        self.failures = []
        """What the next requests get: a status, "silence", or "abort" for samples that end early."""
        self.root, self.delay, self.is_down = model, 0, False
        self.back_as = None
        """If set, a server that is down comes back with this model behind it, once a client looks for it."""
        self._problems = {problem.question: problem for problem in (*builtin_problems(1000), *written_problems())}

    def app(self):
        app = web.Application()
        app.add_routes(
            [
                web.get("/health", self._models),
                web.get("/v1/models", self._models),
                web.post("/v1/completions", self._complete),
                web.post("/v1/chat/completions", self._chat),
            ]
        )
        return app

    async def _models(self, request):
        if self.is_down and self.back_as:
            self.root, self.is_down = self.back_as, False
        return web.json_response({"data": [{"id": self.model, "root": self.root}]}, status=503 if self.is_down else 200)

    async def _complete(self, request):
        body = await request.json()
        if self.is_down:
            request.transport.abort()
            return web.Response()
        if self.failures:
            return await self._fail(self.failures.pop(0), request, body)
        self.requests.append(body)
        self.keys.append(request.headers.get("Authorization"))
        choices = [self._choice(self.answer(body, body["seed"] + n), body, n) for n in range(body["n"])]
        await asyncio.sleep(self.delay)
        return web.json_response({"choices": choices})

    async def _fail(self, failure, request, body):
        if failure == "silence":
            await asyncio.sleep(1.5)
        if isinstance(failure, int):
            return web.Response(status=failure, text=f"planted failure for {request.headers.get('Authorization')}")
        cut_short = {"text": "The answer is 0.", "token_ids": [0], "finish_reason": "abort"}
        return web.json_response({"choices": [cut_short | {"index": index} for index in range(body["n"])]})

    def answer(self, body, seed):
        return self._write(*_read_prompt(body["prompt"]), seed)

    async def _chat(self, request):
        body = await request.json()
        self.requests.append(body)
        [message] = body["messages"]
        if steps := re.findall(r"<step \d+>.*", message["content"]):
            text = f"First wrong step: {planted_error(steps) + 1 or 'none'}"
        else:
            text = self._write(message["content"].partition("\n")[0], "", body["seed"])
        choice = {"index": 0, "message": {"content": text}, "finish_reason": "stop"}
        return web.json_response({"choices": [choice], "usage": {"completion_tokens": len(text.split())}})

    def _write(self, question, written, seed):
        problem = self._problems.get(question.partition("\n")[0], next(iter(self._problems.values())))
        worked, rng = problem.extra["steps"][:-1], random.Random(seed)
        if written.endswith("Thought:"):
            return " Go on.\n"
        if written.endswith("Math:"):
            return (
                " " + continue_solution(worked, problem.answer, re.findall("Math:.+", written), rng, self.error_rate)[0]
            )
        if "The answer" in written:
            return f" is {int(problem.answer) + (MISTAKE in written)}.\n\n" * (not written.rstrip().endswith("."))
        start = [line for line in written.splitlines() if line]
        rest = "".join(continue_solution(worked, problem.answer, start, rng, self.error_rate))
        return "\n" * bool(written and not written.endswith("\n")) + rest + "\n"

    def _choice(self, text, body, index):
        stop = next((stop for stop in body["stop"] if stop in text), None)
        words = (text[: text.index(stop) + len(stop)] if stop else text).split(" ")
        is_cut = len(words) > body["max_tokens"]
        words = words[: body["max_tokens"]]
        return {
            "index": index,
            "text": " ".join(words),
            "token_ids": [0] * len(words),
            "finish_reason": "length" if is_cut else "stop",
            "stop_reason": None if is_cut else stop,
        }


def _read_prompt(prompt):
    """The question and the solution so far, from worked examples or from the tiny tokenizer's chat template."""
    if "[user]" in prompt:
        return prompt.partition("[user]")[2], prompt.partition("[assistant]\n")[2]
    return prompt.rpartition("Problem: ")[2].partition("\nSolution:\n")[::2]


@contextmanager
def serving(model, kind=StandIn, **options):
    """Runs a stand-in on a loopback port, on a thread of its own."""
    server, loop = kind(model, **options), asyncio.new_event_loop()
    runner = web.AppRunner(server.app())
    loop.run_until_complete(runner.setup())
    loop.run_until_complete(web.TCPSite(runner, "127.0.0.1", 0).start())
    server.url = f"http://127.0.0.1:{runner.addresses[0][1]}"
    thread = threading.Thread(target=loop.run_forever)
    thread.start()
    try:
        yield server
    finally:
        loop.call_soon_threadsafe(loop.stop)
        thread.join()
        loop.run_until_complete(runner.cleanup())
        loop.close()


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    for name in ("verb", "model", "--revision", "--host", "--port"):
        parser.add_argument(name)
    arguments = parser.parse_known_args()[0]
    web.run_app(StandIn(arguments.model).app(), host=arguments.host, port=int(arguments.port))
