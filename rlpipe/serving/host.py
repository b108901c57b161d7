"""The champion over HTTP."""

import logging
import socket
from collections.abc import Iterator
from typing import Any

import prometheus_client as prometheus
import uvicorn
from fastapi import FastAPI
from prometheus_client import CollectorRegistry, Counter, Histogram
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from rlpipe.config.control import ControlPipeline
from rlpipe.errors import InputError
from rlpipe.serving import inference
from rlpipe.serving.follower import Follower
from rlpipe.serving.requests import STRANGER, Access, body_of, is_our_user, parsed
from rlpipe.serving.served import Served
from rlpipe.serving.step_log import StepLog
from rlpipe.serving.units import StepRequest, Units

logger = logging.getLogger(__name__)

_KEEP_ALIVE_SECONDS = 4000  # Closing after about one period would race with the next step.
_SHUTDOWN_SECONDS = 5
_MOST_HEAD_BYTES = 2**16
_UNCHANGED = {"status": "ok", "reason": None, "mode": "baseline", "version": None}
_BUCKETS = (0.0001, 0.00025, 0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.1)


def build_app(
    settings: ControlPipeline, follower: Follower, log: StepLog, token: str | None
) -> Access:
    # FastAPI's own pages load their scripts from the internet.
    app = FastAPI(openapi_url=None, telemetry={"tracing": False, "metrics": False, "logs": False})
    units = Units(settings, log)
    metrics = _Metrics(follower, log, units)

    def champion() -> Served:
        if served := follower.current:
            return served
        raise HTTPException(503, follower.problem or f"{settings.name!r} has no champion.")

    @app.exception_handler(HTTPException)
    async def refuse(request: Request, error: HTTPException) -> Response:
        metrics.refusals.labels(error.status_code).inc()
        return JSONResponse({"error": error.detail}, error.status_code, error.headers)

    def answer_to(request: StepRequest) -> dict[str, Any]:
        served, experiment = follower.current, follower.experiment
        if not served and experiment and (experiment.active or request.own):
            return units.step(experiment.watched, request, experiment)
        if not served and request.own:
            return {"action": request.own, **_UNCHANGED}
        return units.step(champion(), request, experiment)

    # Steps run on the event loop, one at a time, so that a unit needs no lock.
    async def step(request: Request) -> Response:
        body = await body_of(request)
        with metrics.seconds.time():
            answer = answer_to(parsed(StepRequest, body))
        metrics.steps.labels(answer["status"]).inc()
        return JSONResponse(answer)

    app.add_route("/step", step, ["POST"])  # A plain route skips FastAPI's costly parameters.

    @app.get("/health")
    @app.get("/v2/health/ready")
    async def ready() -> Response:
        served = follower.current
        ready = bool(served or (follower.experiment and follower.experiment.active))
        state = {"ready": ready, "version": served and served.version}
        return JSONResponse(state, 200 if ready else 503)

    @app.get("/v2/health/live")
    async def live() -> dict[str, Any]:
        return {"live": True}

    @app.get("/metrics")
    async def scrape() -> Response:
        content = prometheus.generate_latest(metrics.registry)
        return Response(content, media_type=prometheus.CONTENT_TYPE_LATEST)

    app.include_router(inference.routes(settings.name, champion))
    return Access(app, token)


class _Metrics(Collector):
    def __init__(self, follower: Follower, log: StepLog, units: Units) -> None:
        self._follower, self._log, self._units = follower, log, units
        self.registry = own = CollectorRegistry()
        self.steps = Counter("rlpipe_steps", "Steps answered.", ["status"], registry=own)
        self.refusals = Counter("rlpipe_refusals", "Requests refused.", ["code"], registry=own)
        self.seconds = Histogram(
            "rlpipe_step_seconds", "Time to work out a step.", buckets=_BUCKETS, registry=own
        )
        for status in ("ok", "fallback"):
            self.steps.labels(status)
        prometheus.ProcessCollector(registry=own)
        own.register(self)

    def collect(self) -> Iterator[prometheus.Metric]:
        follower, served, log = self._follower, self._follower.current, self._log
        gauges = [
            ("champion_version", "0 where there is none.", (served and served.version) or 0),
            ("champion_behind", "1 if it cannot be followed.", follower.problem is not None),
            ("handed_back", "Hand-backs that await a release.", len(follower.hand_backs.standing)),
            ("units", "Units with a history.", len(self._units)),
            ("log_rows_waiting", "Steps in memory, not yet logged.", log.waiting),
            ("log_seconds_left", "Until the log fills its disk.", log.seconds_left),
        ]
        counters = [
            ("champion_swaps", "Changes of champion.", follower.swaps),
            ("log_rows", "Steps logged.", log.written),
            ("log_rows_lost", "Steps not logged.", log.lost),
        ]
        for family, members in ((GaugeMetricFamily, gauges), (CounterMetricFamily, counters)):
            yield from (family(f"rlpipe_{name}", text, value) for name, text, value in members)


class _Protocol(HttpToolsProtocol):
    """uvicorn's quick parser, with a limit on a request's headers and a look at who connects."""

    _head_bytes: int | None = 0

    def connection_made(self, transport: Any) -> None:
        super().connection_made(transport)
        if not self.config.app.has_token:  # type: ignore[union-attr]
            self.app_state = {STRANGER: not is_our_user(self.client, self.server)}

    def data_received(self, data: bytes) -> None:
        if self._head_bytes is not None:
            self._head_bytes += len(data)
        super().data_received(data)
        if (self._head_bytes or 0) > _MOST_HEAD_BYTES:
            self.send_400_response(f"The headers are over {_MOST_HEAD_BYTES:,} bytes.")

    def on_headers_complete(self) -> None:
        self._head_bytes = None
        super().on_headers_complete()

    def on_message_complete(self) -> None:
        self._head_bytes = 0
        super().on_message_complete()


def listen(address: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in address else socket.AF_INET
    try:
        listener = socket.create_server((address, port), family=family, backlog=2048)
    except (OSError, OverflowError) as error:
        raise InputError(f"Cannot listen on {address} at port {port}: {error}.") from None
    # asyncio sets it only on sockets of its own making, and each answer would wait 40 ms.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def serve(app: Access, listener: socket.socket) -> None:
    """Until a signal comes. Requests that are under way are answered first."""
    address, port = listener.getsockname()[:2]
    logger.info("Listening on http://%s:%d", f"[{address}]" if ":" in address else address, port)
    server_of(app).run([listener])


def server_of(app: Access) -> uvicorn.Server:
    config = uvicorn.Config(
        app,
        http=_Protocol,
        log_config=None,
        access_log=False,
        lifespan="off",
        ws="none",
        proxy_headers=False,
        server_header=False,
        workers=1,
        timeout_keep_alive=_KEEP_ALIVE_SECONDS,
        timeout_graceful_shutdown=_SHUTDOWN_SECONDS,
    )
    return uvicorn.Server(config)
