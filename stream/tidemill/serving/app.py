"""The application and the server of `tidemill serve`."""

import contextlib
import logging
from collections.abc import Callable, Iterator

from prometheus_client import CollectorRegistry
from prometheus_client.core import CounterMetricFamily, Metric
from prometheus_client.registry import Collector
from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response
from starlette.routing import Route

from tidemill.concurrency import handle_stop_signals
from tidemill.monitor.connections import DEFAULT_TIMEOUT_SECONDS
from tidemill.monitor.server import create_monitor_routes, create_server, get_url, open_listener
from tidemill.serving.predict import PredictEndpoint
from tidemill.serving.publisher import EventPublisher, EventTopic
from tidemill.serving.reloader import ModelReloader
from tidemill.settings.base import parse_duration
from tidemill.settings.operations import ServeSettings

log = logging.getLogger(__name__)


def build_app(reloader: ModelReloader, settings: ServeSettings, topic: EventTopic | None = None) -> Starlette:
    """Return the routes for scoring, probes, metrics and the dashboard."""
    registry = CollectorRegistry()
    publisher = EventPublisher(topic, registry) if topic else None
    endpoint = PredictEndpoint(reloader, settings, registry, publisher)
    registry.register(_ReloaderCollector(reloader))

    # The monitor's own probes would compute the dashboard's data after every swap.
    async def handle_liveness(request: Request) -> Response:
        return PlainTextResponse("ok\n")

    async def handle_readiness(request: Request) -> Response:
        return PlainTextResponse("ok\n") if reloader.current else PlainTextResponse("starting\n", 503)

    routes = [
        Route("/predict", endpoint.handle_predict, methods=["POST"]),
        Route("/healthz", handle_liveness),
        Route("/readyz", handle_readiness),
        *create_monitor_routes(
            lambda: reloader.current.get_dashboard_data() if reloader.current else None, registry
        ),
    ]
    app = Starlette(routes=routes)
    app.state.publisher = publisher
    return app


def serve_model(
    reloader: ModelReloader,
    settings: ServeSettings,
    on_loaded: Callable[[], None],
    topic: EventTopic | None = None,
) -> None:
    """Serve until SIGTERM or SIGINT. `on_loaded` is called at the start, and after a delayed first load."""
    app, reloader.event_topic = build_app(reloader, settings, topic), topic
    with open_listener(settings.host, settings.port) as listener:
        reloader.reload_model()
        if reloader.current is None:
            log.warning("The run has no snapshots yet. Until it has, requests get the status 503.")
        # A slow body must get its status 408 before the connection times out.
        timeout_seconds = max(DEFAULT_TIMEOUT_SECONDS, 2 * parse_duration(settings.body_timeout))
        server = create_server(app, listener, timeout_seconds)
        server.config.load()
        on_loaded()
        # uvicorn raises the signal again once it has stopped. Handling it makes the exit status 0.
        with (
            handle_stop_signals(),
            app.state.publisher.publish_in_background() if topic else contextlib.nullcontext(),
            reloader.poll_in_background(parse_duration(settings.poll_every), on_loaded),
        ):
            log.info("Scoring at %spredict. Dashboard: %s", get_url(listener), get_url(listener))
            server.run([listener])


class _ReloaderCollector(Collector):
    def __init__(self, reloader: ModelReloader) -> None:
        self._reloader = reloader

    def collect(self) -> Iterator[Metric]:
        swaps, failures = self._reloader.swap_count, self._reloader.failure_count
        yield CounterMetricFamily("tidemill_serve_swaps", "Changes of the served snapshot.", swaps)
        yield CounterMetricFamily(
            "tidemill_serve_load_failures", "Failed attempts to load a snapshot.", failures
        )
