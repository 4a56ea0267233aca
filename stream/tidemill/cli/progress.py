"""Progress on standard error: a bar on a terminal, and otherwise a line every few seconds."""

import contextlib
import gc
import logging
import sys
import time
from collections.abc import Callable, Iterator

from numba.core import event

from tidemill.cli.terminal import format_value
from tidemill.monitor.findings import get_label_gap
from tidemill.protocols import RunStatus
from tidemill.runtime.process import skip_optional_imports

log = logging.getLogger(__name__)

Renderer = Callable[[str, float | None], None]


class ProgressObserver:
    """Renders the event count, the throughput and the recent loss every `interval_seconds`."""

    def __init__(self, render: Renderer, interval_seconds: float) -> None:
        self._render, self._interval_seconds = render, interval_seconds
        self._previous: tuple[float, int] | None = None

    def update(self, status: RunStatus) -> None:
        now, event_count = time.monotonic(), status.run.event_count
        previous_time, previous_count = self._previous = self._previous or (now, event_count)
        if now - previous_time < self._interval_seconds:
            return
        self._previous, summary = (now, event_count), status.run.get_summary()
        parts = [
            f"{event_count:,} events",
            f"{(event_count - previous_count) / (now - previous_time):,.0f}/s",
        ]
        loss_name = summary.get("loss_name", "")
        if (loss := summary.get("recent", {}).get(loss_name)) is not None:
            parts.append(f"recent {loss_name.replace('_', ' ')} {format_value(loss)}")
        if status.progress.lag is not None:
            parts.append(f"lag {status.progress.lag:,}")
        flags = {
            "paused": summary["paused"],
            "no labels": get_label_gap(summary),
            "held back": status.hold_reason,
        }
        parts += [name for name, is_set in flags.items() if is_set]
        self._render(", ".join(parts), status.progress.fraction)


@contextlib.contextmanager
def show_progress() -> Iterator[ProgressObserver]:
    with report_compilation():
        if sys.stderr.isatty():
            with _show_bar() as render:
                yield ProgressObserver(render, interval_seconds=0.5)
        else:
            yield ProgressObserver(_log_line, interval_seconds=5.0)


def report_compilation() -> contextlib.AbstractContextManager[object]:
    """Prepare to load kernels, and log one message if any of them has to be compiled."""
    skip_optional_imports()
    gc.freeze()  # The modules are imported by now, and the first collection would traverse them all.
    context: contextlib.AbstractContextManager[object] = event.install_listener(
        "numba:compile", _CompileListener()
    )
    return context


class _CompileListener(event.Listener):  # type: ignore[misc]
    _has_logged = False

    def on_start(self, _: object) -> None:
        if not self._has_logged:
            self._has_logged = True
            log.info("Compiling the kernels for this machine. Later runs start at once.")

    def on_end(self, _: object) -> None:
        pass


def _log_line(text: str, fraction: float | None) -> None:
    log.info("%s", text if fraction is None else f"{fraction:4.0%}  {text}")


@contextlib.contextmanager
def _show_bar() -> Iterator[Renderer]:
    from rich import console, progress

    bar = progress.Progress(
        progress.BarColumn(24),
        progress.TaskProgressColumn(),
        progress.TextColumn("{task.description}", markup=False),
        console=console.Console(stderr=True),
        transient=True,
        redirect_stdout=False,
        refresh_per_second=4,
    )
    task = bar.add_task("starting", total=None)
    stream_handlers = [
        handler for handler in logging.root.handlers if isinstance(handler, logging.StreamHandler)
    ]
    stderr_handlers = [handler for handler in stream_handlers if handler.stream is sys.stderr]
    with contextlib.ExitStack() as stack, bar:
        for handler in stderr_handlers:  # Rich has replaced sys.stderr by a stream that prints above the bar.
            stack.callback(handler.setStream, handler.setStream(sys.stderr))
        yield lambda text, fraction: bar.update(
            task, description=text, completed=fraction, total=None if fraction is None else 1
        )
