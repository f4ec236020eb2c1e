"""A stand-in for vLLM that answers at once: `python instant_server.py MODEL PORT`. The answer to each problem is 1."""

import random
import sys

from aiohttp import web

from prmflow.core.files import Record

STEPS, SLIP, MISTAKE = 10, 0.07, "about"


def continuation(written: str, seed: int) -> Record:
    rng, text = random.Random(seed), ""
    for _ in range(STEPS - 1 - written.count("\n")):
        a, b, word = rng.getrandbits(9), rng.getrandbits(9), MISTAKE if rng.random() < SLIP else "just"
        text += f"With {b} more, there are {word} {a} + {b} = {a + b} of them.\n"
    text += f"The answer is {1 + (MISTAKE in written + text)}.\n\n"
    return {"text": text, "token_ids": [0] * (len(text) // 3), "finish_reason": "stop", "stop_reason": "\n\n"}


async def complete(request: web.Request) -> web.Response:
    body = await request.json()
    written = body["prompt"].rpartition("Solution:\n")[2]
    return web.json_response(
        {"choices": [continuation(written, body["seed"] + n) | {"index": n} for n in range(body["n"])]}
    )


async def models(_: web.Request) -> web.Response:
    return web.json_response({"data": [{"id": sys.argv[1]}]})


if __name__ == "__main__":
    app = web.Application()
    app.add_routes([web.get("/v1/models", models), web.post("/v1/completions", complete)])
    web.run_app(app, host="127.0.0.1", port=int(sys.argv[2]), print=None, access_log=None, backlog=1024)
