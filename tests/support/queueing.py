"""A stand-in with vLLM's queueing: each replica runs a few sequences at a time, in the order that they came."""

import asyncio
from collections import defaultdict

from aiohttp import web

from support.server import StandIn


class Queueing(StandIn):
    def __init__(self, model, replicas=1, running=1024, seconds=0.05):
        super().__init__(model)
        self.running, self.seconds = running, seconds
        """How many sequences a replica runs at once, and how long those take."""
        self.prompts = defaultdict(set)
        """By the rank that a request asked for."""
        self.most_queued = self.abandoned = 0
        self.is_stuck = False
        self._queues = [[] for _ in range(replicas)]
        self._generated, self._engines = [0] * replicas, {}

    def app(self):
        app = super().app()
        app.add_routes([web.get("/metrics", self._metrics)])
        return app

    async def _models(self, request):
        return web.json_response({"data": [{"id": self.model, "root": self.root, "owned_by": "vllm"}]})

    async def _metrics(self, request):
        lines = [
            f'vllm:generation_tokens_total{{engine="{rank}",model_name="{self.model}"}} {count}\n'
            for rank, count in enumerate(self._generated)
        ]
        return web.Response(text="# TYPE vllm:generation_tokens_total counter\n" + "".join(lines))

    async def _complete(self, request):
        body, asked = await request.json(), request.headers.get("X-data-parallel-rank")
        self.requests.append(body)
        self.prompts[asked].add(body["prompt"])
        rank, done = int(asked or 0), asyncio.Event()
        self._queues[rank] += [None] * (body["n"] - 1) + [done]
        self.most_queued = max(self.most_queued, len(self._queues[rank]))
        if rank not in self._engines or self._engines[rank].done():
            self._engines[rank] = asyncio.create_task(self._run(rank))
        await done.wait()
        self.abandoned += request.transport is None
        texts = (f" The answer is {(body['seed'] + index) % 7}.\n\n" for index in range(body["n"]))
        return web.json_response({"choices": [self._choice(text, body, index) for index, text in enumerate(texts)]})

    async def _run(self, rank):
        queue = self._queues[rank]
        while queue:
            batch = queue[: self.running]
            await asyncio.sleep(self.seconds)
            if not self.is_stuck:
                del queue[: len(batch)]
                self._generated[rank] += len(batch)
                for done in filter(None, batch):
                    done.set()
