"""`POST /predict`: limits, parsing and the response."""

import asyncio
import collections
import json
import time
from typing import NamedTuple

import orjson
from prometheus_client import CollectorRegistry, Counter, Histogram
from starlette.concurrency import run_in_threadpool
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response

from tidemill.errors import UsageError, suggest_name
from tidemill.schema.columns import SERVED_VERSION
from tidemill.serving.fields import FieldErrors
from tidemill.serving.publisher import EventPublisher, stamp_events
from tidemill.serving.reloader import ModelReloader
from tidemill.settings.base import parse_duration
from tidemill.settings.operations import ServeSettings
from tidemill.steps import JsonObject

DEFAULT_CONTRIBUTIONS, MAX_CONTRIBUTIONS = 5, 100
_REQUEST_KEYS = ("events", "contributions")
_USAGE = 'Send a JSON object such as {"events": [{"price": 3.5, "site": "north"}]}.'
# Smaller requests run on the event loop, since a thread switch would cost more than the work.
_MAX_INLINE_BYTES, _MAX_INLINE_EVENTS = 1 << 16, 128
_LATENCY_BUCKETS = (0.00025, 0.0005, 0.001, 0.002, 0.005, 0.01, 0.025, 0.1, 0.5, 2.5)


class HttpError(Exception):
    """A rejected request. The message quotes no value from it."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


class PredictRequest(NamedTuple):
    events: list[JsonObject]
    contribution_count: int


def parse_request(body: bytes, max_events: int) -> PredictRequest:
    """Parse a JSON `body` of at most `max_events` events, or raise `HttpError`."""
    try:
        # Unlike orjson, this keeps every digit of a long id, and accepts the NaN that Python clients write.
        fields = json.loads(body)
    except json.JSONDecodeError as error:
        detail = f"{error.msg.removesuffix(' at')} at character {error.pos + 1}"
        raise HttpError(400, f"The body is not valid JSON: {detail}. {_USAGE}") from None
    except UnicodeError:
        raise HttpError(400, "The body is not UTF-8 text.") from None
    except (RecursionError, ValueError):
        raise HttpError(400, "The body is nested too deep, or has a number that is too long.") from None
    if not isinstance(fields, dict) or not isinstance(events := fields.get("events"), list):
        raise HttpError(400, f"The body has no list of events. {_USAGE}")
    if unknown_keys := [key for key in fields if key not in _REQUEST_KEYS]:
        hint = suggest_name(unknown_keys[0][:100], _REQUEST_KEYS)
        raise HttpError(400, f"The body may have only the keys 'events' and 'contributions'.{hint}")
    if len(events) > max_events:
        raise HttpError(413, f"There are {len(events):,} events, and serve.max_events allows {max_events:,}.")
    for index, event in enumerate(events):
        if not isinstance(event, dict):
            raise HttpError(400, f"events[{index}] is not a JSON object.")
    count = fields.get("contributions") or 0
    if not isinstance(count, int) or not 0 <= count <= MAX_CONTRIBUTIONS:
        raise HttpError(400, f"contributions takes true, false or an integer up to {MAX_CONTRIBUTIONS}.")
    return PredictRequest(events, DEFAULT_CONTRIBUTIONS if count is True else count)


class PredictEndpoint:
    """Scores with the current model of `reloader`, and records its metrics in `registry`."""

    def __init__(
        self,
        reloader: ModelReloader,
        settings: ServeSettings,
        registry: CollectorRegistry,
        publisher: EventPublisher | None,
    ) -> None:
        self._publisher = publisher
        self._reloader, self._settings, self._active_count = reloader, settings, 0
        self._body_timeout_seconds = parse_duration(settings.body_timeout)
        self._requests = Counter(
            "tidemill_serve_requests", "Requests to /predict, by status.", ["status"], registry=registry
        )
        self._events = Counter("tidemill_serve_scored_events", "Events scored over HTTP.", registry=registry)
        self._unknown_fields = Counter(
            "tidemill_serve_unknown_fields",
            "Fields of scored events that the model has never seen.",
            registry=registry,
        )
        self._missing_fields = Counter(
            "tidemill_serve_missing_fields",
            "Scored events that lack a usual field.",
            ["field"],
            registry=registry,
        )
        self._latency = Histogram(
            "tidemill_serve_latency_seconds",
            "Time from the start of a request to its predictions.",
            buckets=_LATENCY_BUCKETS,
            registry=registry,
        )

    async def handle_predict(self, request: Request) -> Response:
        started_at, status = time.perf_counter(), 500
        self._active_count += 1
        try:
            body, status = await self._process_request(request), 200
            self._latency.observe(time.perf_counter() - started_at)
            return Response(body, media_type="application/json")
        except HttpError as error:
            status = error.status
            headers = {408: {"Connection": "close"}, 503: {"Retry-After": "1"}}.get(status)
            return JSONResponse({"error": str(error)}, status, headers)
        finally:
            self._active_count -= 1
            self._requests.labels(status).inc()

    async def _process_request(self, request: Request) -> bytes:
        if self._active_count > self._settings.max_requests:
            raise HttpError(503, "More requests are in progress than serve.max_requests allows. Try again.")
        body, limit = await self._read_body(request), self._settings.max_events
        is_small = len(body) <= _MAX_INLINE_BYTES
        parsed = (
            parse_request(body, limit) if is_small else await run_in_threadpool(parse_request, body, limit)
        )
        if is_small and len(parsed.events) <= _MAX_INLINE_EVENTS and not parsed.contribution_count:
            return self._score_events(parsed)
        return await run_in_threadpool(self._score_events, parsed)

    def _score_events(self, request: PredictRequest) -> bytes:
        if (loaded := self._reloader.current) is None:
            raise HttpError(503, "The run has no snapshot yet. Try again.")
        if refusal := loaded.get_refusal():
            raise HttpError(503, refusal)
        model, events = loaded.model, request.events
        data = model.settings.data
        ids = stamp_events(events, data) if self._publisher else []
        try:
            columns = {name: column.tolist() for name, column in model.predict_columns(events).items()}
            aggregates = {name: columns.pop(name) for name in loaded.aggregate_names}
            fields = {"predictions": columns.pop("prediction"), "model_version": model.version, **columns}
            if request.contribution_count:
                fields["contributions"] = model.contributions(events, request.contribution_count)
        except UsageError as error:
            raise HttpError(400, str(error)) from None
        self._events.inc(len(events))
        self._count_field_errors(list(map(loaded.field_checker.check_event, events)))
        if self._publisher:
            served = {
                data.served_prediction: fields["predictions"],
                SERVED_VERSION: [model.version] * len(events),
            }
            self._publisher.add_events(events, ids, served | aggregates)
            fields |= {"ids": [str(event_id) for event_id in ids]} if data.id else {}
        return orjson.dumps(fields)

    def _count_field_errors(self, errors: list[FieldErrors]) -> None:
        self._unknown_fields.inc(sum(error.unknown_count for error in errors))
        for name, count in collections.Counter(
            name for error in errors for name in error.missing_names
        ).items():
            self._missing_fields.labels(name).inc(count)

    async def _read_body(self, request: Request) -> bytes:
        if request.headers.get("content-encoding", "identity") != "identity":
            raise HttpError(415, "Send the body uncompressed.")
        self._check_size(int(request.headers.get("content-length", 0)))
        body = bytearray()
        try:
            async with asyncio.timeout(self._body_timeout_seconds):
                async for chunk in request.stream():
                    body += chunk
                    self._check_size(len(body))
        except TimeoutError:
            raise HttpError(408, "The body did not arrive within serve.body_timeout.") from None
        except ClientDisconnect:
            raise HttpError(400, "The body was truncated.") from None
        return bytes(body)

    def _check_size(self, size: int) -> None:
        if size > (limit := self._settings.max_body_bytes):
            raise HttpError(
                413, f"The body is over serve.max_body_bytes ({limit:,}). Send fewer events at a time."
            )
