"""Prometheus metrics of a run. Label cardinality is bounded, and an undefined metric has no sample."""

import functools
import time
import zlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from tidemill.labels.matching import JOIN_OUTCOMES
from tidemill.monitor.dashboard_data import DashboardData
from tidemill.monitor.health import STATES, check_health

MAX_DRIFT_SCORES = 20
_MAX_LABEL_LENGTH = 100
_LABEL_KINDS = ("matched", "early", "duplicate", "late", "orphan", "repeated")
_QUALITY_METRICS = {
    "loss": ("loss", "Mean log loss, squared error or Poisson deviance, depending on the task."),
    "loss_standard_error": ("loss_standard_error", "Standard error of the mean loss."),
    "auc": ("auc", "Area under the ROC curve."),
    "rmse": ("rmse", "Root mean squared error."),
    "error_rate": ("error_ratio", "Fraction of events that were misclassified."),
    "calibration": ("calibration_ratio", "Mean prediction divided by mean label."),
    "calibration_error": ("calibration_error", "Expected calibration error over ten bins."),
    "mean_prediction": ("mean_prediction", "Mean prediction for labelled events."),
    "mean_label": ("mean_label", "Mean label."),
    "judged": ("judged_events", "Labelled events that were evaluated."),
}


class RunCollector(Collector):
    def __init__(self, get_data: Callable[[], DashboardData | None]) -> None:
        self._get_data = get_data
        self._counter_maxima: dict[tuple[str, ...], float] = {}

    def collect(self) -> Iterable[Metric]:
        if data := self._get_data():
            for collect in (
                _collect_health,
                _collect_run,
                _collect_quality,
                _collect_challengers,
                _collect_drift,
                _collect_join,
            ):
                yield from (self._hold_counter(family) for family in collect(data) if family.samples)

    def _hold_counter(self, family: Metric) -> Metric:
        """A recovery returns to a snapshot's counts, and Prometheus would read the decrease as a reset."""
        for index, sample in enumerate(family.samples if family.type == "counter" else ()):
            key = (sample.name, *sample.labels.values())
            self._counter_maxima[key] = max(sample.value, self._counter_maxima.get(key, 0.0))
            family.samples[index] = sample._replace(value=self._counter_maxima[key])
        return family


def _truncate_label(name: str) -> str:
    """Truncate `name` with a checksum suffix, so that names with a common prefix stay distinct series."""
    if len(name) <= _MAX_LABEL_LENGTH:
        return name
    return f"{name[: _MAX_LABEL_LENGTH - 9]}~{zlib.crc32(name.encode()):08x}"


def _make_family(family_type: Any, name: str, help_text: str, value: Any, label: str | None = None) -> Metric:
    """Return one metric family. With a `label`, `value` maps label values to sample values."""
    family = family_type(f"tidemill_{name}", help_text, labels=[label] if label else [])
    samples = {(_truncate_label(key),): each for key, each in value.items()} if label else {(): value}
    for labels, sample in samples.items():
        if sample is not None:
            family.add_metric(labels, float(sample))
    return family  # type: ignore[no-any-return]


_make_gauge = functools.partial(_make_family, GaugeMetricFamily)
_make_counter = functools.partial(_make_family, CounterMetricFamily)


def _collect_health(data: DashboardData) -> Iterator[Metric]:
    health = check_health(data, time.time())
    verdict = {state: state == health["state"] for state in STATES}
    conditions = {state: state in health["conditions"] for state in STATES}
    yield _make_gauge("health_state", "1 for the state that the dashboard shows.", verdict, "state")
    yield _make_gauge("health_condition", "1 for every state that applies.", conditions, "state")


def _collect_run(data: DashboardData) -> Iterator[Metric]:
    summary, snapshot_age = data["summary"], data["last_snapshot"] and time.time() - data["last_snapshot"]
    yield _make_counter("events", "Records read, across all resumes.", summary["events"])
    yield _make_counter("learned", "Rows that the main model trained on after sampling.", summary["learned"])
    yield _make_counter("rejected", "Records rejected.", summary["rejected"])
    yield _make_counter("duplicates", "Events that repeat an earlier id.", summary.get("duplicates", 0))
    yield _make_gauge("sampling_ratio", "Fraction of labelled events trained on.", summary["sampling_rate"])
    yield _make_gauge("lag_events", "Unread events in the source.", data.get("lag"))
    yield _make_gauge("paused", "1 while learning is paused.", data["paused"])
    yield _make_gauge("model_version", "Rows that the model has trained on.", data["version"])
    yield _make_gauge("nonzero_weights", "Non-zero weights of the model.", data["nonzeros"])
    yield _make_gauge("snapshot_age_seconds", "Time since the last snapshot.", snapshot_age)
    if data["mode"] == "live":
        update_time = data["update_time"]
        yield _make_gauge("heartbeat_timestamp_seconds", "When the engine last reported.", update_time)


def _collect_quality(data: DashboardData) -> Iterator[Metric]:
    summary = data["summary"]
    windows = {"overall": summary} | {key: summary[key] for key in ("recent", "holdout") if key in summary}
    if frozen := summary.get("frozen"):
        windows |= {"frozen_overall": frozen, "frozen_recent": frozen["recent"]}
    yield _make_gauge("warmup_events", "Events scored before any learning.", summary.get("warmup_count"))
    for key, (name, help_text) in _QUALITY_METRICS.items():
        values = {window: metrics.get(key) for window, metrics in windows.items()}
        yield _make_gauge(name, help_text, values, "window")
    base_losses = {window: metrics["base_rate"]["loss"] for window, metrics in windows.items()}
    yield _make_gauge("base_rate_loss", "Loss of predicting the running mean label.", base_losses, "window")
    expected_loss = summary.get("expected", {}).get("log_loss")
    yield _make_gauge("expected_loss", "Recent log loss, estimated without labels.", expected_loss)


def _collect_challengers(data: DashboardData) -> Iterator[Metric]:
    challengers = data["summary"].get("challengers", {}).items()
    losses = {name: metrics["recent"]["loss"] for name, metrics in challengers}
    deltas = {name: metrics["difference"] for name, metrics in challengers}
    has_failed = {name: bool(metrics["failure"]) for name, metrics in challengers}
    yield _make_gauge("challenger_loss", "Recent loss of each challenger.", losses, "challenger")
    yield _make_gauge("challenger_loss_difference", "Mean loss minus the champion's.", deltas, "challenger")
    yield _make_gauge("challenger_failed", "1 for a challenger that has failed.", has_failed, "challenger")


def _collect_drift(data: DashboardData) -> Iterator[Metric]:
    drift, incidents = data["drift"], data["drift"]["open_incidents"]
    open_counts = {kind: sum(each["kind"] == kind for each in incidents) for kind in drift["by_kind"]}
    scores = {feature["name"]: feature["score"] for feature in drift["features"][:MAX_DRIFT_SCORES]}
    top = {incident["feature"]: 1 for incident in incidents if incident["feature"]}
    yield _make_counter("drift_incidents", "Incidents opened.", drift["incidents"])
    yield _make_gauge("drift_open_incidents", "Incidents that are open.", open_counts, "kind")
    yield _make_gauge("drift_incident_feature", "1 for the top column of an open incident.", top, "feature")
    yield _make_gauge("drift_score", "Population stability index of the top columns.", scores, "feature")


def _collect_join(data: DashboardData) -> Iterator[Metric]:
    if join := data["join"]:
        outcomes = {outcome: join[outcome] for outcome in JOIN_OUTCOMES}
        labels = {kind: join[f"labels_{kind}"] for kind in _LABEL_KINDS}
        yield _make_gauge("join_pending_events", "Events waiting for their labels.", join["pending"])
        yield _make_gauge("join_spilled_bytes", "Size of the pending events on disk.", join["spilled_bytes"])
        yield _make_gauge("join_label_outage", "1 while events arrive but labels do not.", join["outage"])
        yield _make_counter("join_released", "Events whose label windows closed.", outcomes, "outcome")
        yield _make_counter("join_labels", "Label records, by join outcome.", labels, "kind")
