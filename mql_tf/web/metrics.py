"""Prometheus metrics, and the ASGI middleware that records each request."""

import time
from collections.abc import Callable, Iterator

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from starlette.types import ASGIApp, Message, Receive, Scope, Send

_SECONDS_BUCKETS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 120)

# A name, which is a counter's if it ends in `_total`, its description and its value.
type Reading = tuple[str, str, float]


class Metrics:
    def __init__(self, read_state: Callable[[], list[Reading]]) -> None:
        self._read_state, self.registry = read_state, CollectorRegistry()
        ProcessCollector(registry=self.registry)
        self.registry.register(self)
        self.requests = Counter(
            "mql_requests",
            "Requests by route and status.",
            ["route", "status"],
            registry=self.registry,
        )
        self.latency = Histogram(
            "mql_request_seconds",
            "Latency.",
            ["route"],
            registry=self.registry,
            buckets=_SECONDS_BUCKETS,
        )
        self.batch_size = Histogram(
            "mql_batch_questions",
            "Questions per batch.",
            registry=self.registry,
            buckets=[2**exponent for exponent in range(9)],
        )
        self.questions = Counter("mql_questions", "Questions.", ["outcome"], registry=self.registry)

    def collect(self) -> Iterator[Metric]:
        for name, description, value in self._read_state():
            family = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
            yield family(name, description, value)


class RequestRecorder:
    def __init__(self, app: ASGIApp, metrics: Metrics) -> None:
        self._app, self._metrics = app, metrics

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        start_time, status = time.perf_counter(), 500

        async def record_status(message: Message) -> None:
            nonlocal status
            status = message.get("status", status)
            await send(message)

        try:
            await self._app(scope, receive, record_status)
        finally:
            if scope["type"] == "http":
                route = getattr(scope.get("route"), "path", "none")  # Bounds the number of labels.
                self._metrics.requests.labels(route, status).inc()
                self._metrics.latency.labels(route).observe(time.perf_counter() - start_time)
