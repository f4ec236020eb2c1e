"""What a server counts, for Prometheus."""

import time
from collections.abc import Iterator

from prometheus_client import CollectorRegistry, Counter, Histogram, Metric, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from prmflow.serving.host import Host

SECONDS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300)


class Metrics:
    def __init__(self, host: Host) -> None:
        self._host, self.registry = host, CollectorRegistry()
        self.requests = self._counter("requests", "Requests that were answered.", "route", "status")
        self.seconds = Histogram(
            "prmflow_request_seconds", "Time to answer.", ["route"], buckets=SECONDS, registry=self.registry
        )
        self.samples = self._counter("policy_samples", "Replies drawn from the policy.")
        self.samples_saved = self._counter("policy_samples_saved", "Replies not drawn, as the answer was settled.")
        self.samples_unscored = self._counter("policy_samples_unscored", "Replies that were not scored whole.")
        self.tokens = self._counter("policy_tokens", "Tokens, as the policy counted them.", "kind")
        self.registry.register(self)
        ProcessCollector(registry=self.registry)

    def collect(self) -> Iterator[Metric]:
        host = self._host
        model = GaugeMetricFamily("prmflow_model_info", "The model that is being served.", labels=["model", "version"])
        model.add_metric([host.model.name, str(host.model.version or "")], 1)
        yield model
        yield GaugeMetricFamily("prmflow_solutions_waiting", "Solutions that have no scores yet.", host.unanswered)
        yield CounterMetricFamily("prmflow_solutions", "Solutions that were scored.", host.answered)
        yield CounterMetricFamily("prmflow_batches", "Batches that were scored.", host.batches)

    def _counter(self, name: str, meaning: str, *labels: str) -> Counter:
        return Counter(f"prmflow_{name}", meaning, labels, registry=self.registry)


class Timed:
    """Counts and times each request under its route, and never under a path that a client made up."""

    def __init__(self, app: ASGIApp, metrics: Metrics) -> None:
        self._app, self._metrics = app, metrics

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        started, status = time.perf_counter(), 500

        async def noted(message: Message) -> None:
            nonlocal status
            status = message.get("status", status)
            await send(message)

        try:
            return await self._app(scope, receive, noted)
        finally:
            route = scope["route"].path if "route" in scope else "other"
            self._metrics.requests.labels(route, status).inc()
            self._metrics.seconds.labels(route).observe(time.perf_counter() - started)
