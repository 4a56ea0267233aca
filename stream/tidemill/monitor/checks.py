"""The health checks. Each is one tile of the dashboard."""

import math
from typing import Any, Literal, NamedTuple

from tidemill.engine.duplicates import is_frequent
from tidemill.monitor.dashboard_data import DashboardData
from tidemill.monitor.findings import (
    describe_duplicates,
    describe_label_gap,
    describe_label_run,
    get_label_gap,
)
from tidemill.store.run_state import STALL_SECONDS, RunState

_MIN_LABEL_COUNT = 200
_STANDARD_ERRORS = 3
_MAX_REJECTED_FRACTION = 0.01
_MAX_LAG_SECONDS = 60
_LOSS_TITLES = {"log_loss": "Log loss", "mean_squared_error": "Squared error", "poisson_deviance": "Deviance"}

State = Literal[
    "not_running",
    "stopped",
    "no_labels",
    "one_class",
    "unhealthy",
    "held_back",
    "degraded",
    "warming_up",
    "not_checked",
    "healthy",
]


class Check(NamedTuple):
    title: str
    value: str
    detail: str
    state: State | None = "healthy"
    """None if the check is inconclusive, and does not affect the verdict."""
    message: str = ""


def is_stalled(data: DashboardData, now: float) -> bool:
    return bool(data["mode"] == "live" and now - data["update_time"] > STALL_SECONDS)


def run_checks(data: DashboardData, now: float) -> list[Check]:
    """Return the checks that apply to `data` at Unix time `now`."""
    summary = data["summary"]
    if components := data.get("components"):
        return _check_components(summary, components)
    if data.get("path"):
        return _check_path(summary)
    quality = [
        _check_loss(summary),
        _check_frozen_loss(summary),
        _check_accuracy(summary),
        _check_calibration(summary["recent"], data["evaluation"]["task"]),
    ]
    checks = [
        _check_run_state(data["run_state"]),
        _check_label_gap(summary),
        _check_label_run(summary),
        _check_promotion(data["hold_reason"]),
        *(quality if data["supervised"] else []),
        _check_drift(data["drift"], is_enabled=data["is_drift_enabled"]),
        _check_rejections(summary, data["throughput_history"][-300:] if data["mode"] == "live" else []),
        _check_duplicates(summary),
        data["join"] and _check_label_join(data["join"], summary.get("expected")),
        _check_throughput(data, now),
    ]
    return [check for check in checks if check]


def _check_run_state(fields: dict[str, Any] | None) -> Check | None:
    if not fields or not (message := (run := RunState(**fields)).describe()):
        return None
    state: State = "stopped" if run.phase == "stopped" else "not_running"
    return Check("Run", run.phase.capitalize(), "not learning", state, message)


def _check_label_gap(summary: dict[str, Any]) -> Check | None:
    if not (gap := get_label_gap(summary)):
        return None
    return Check("Labels", "None", f"in {gap:,} events", "no_labels", describe_label_gap(gap))


def _check_label_run(summary: dict[str, Any]) -> Check | None:
    if not (run := summary.get("label_run")):
        return None
    return Check(
        "Labels", f"{run['length']:,}", "of one class in a row", "one_class", describe_label_run(run)
    )


def _check_promotion(hold_reason: str | None) -> Check | None:
    if not hold_reason:
        return None
    return Check("Snapshot", "Held back", "an older one is served", "held_back", hold_reason)


def _check_path(summary: dict[str, Any]) -> list[Check]:
    """A regularisation path has no prequential metrics, so its cross-validation is checked instead."""
    path, selected = summary["path"], summary["path"]["chosen"]
    detail = f"{selected['deviance_explained']:.1%} in training"
    state: State
    if (explained := selected.get("cv_deviance_explained")) is None:
        value, state, message = "n/a", "degraded", "The model was not cross-validated."
    elif explained <= 0:
        value, state, message = f"{explained:.1%}", "degraded", "No penalty outperforms the base rate."
    else:
        value, state = f"{explained:.1%}", "healthy"
        message = f"The selected model explains {explained:.0%} of the held-out deviance."
    return [
        Check("Deviance explained", value, detail, state, " ".join([message, *path["notes"]])),
        Check("Subset size", f"{selected['size']}", f"of at most {path['penalties'] - 1}")
        if "size" in selected
        else Check(
            "Penalty", f"{selected['lambda']:.3g}", f"of {path['penalties']:,}, alpha {path['alpha']:g}"
        ),
        Check("Coefficients", f"{selected['nonzeros']:,}", f"terms: {path['terms']}"),
        Check("Rows fitted", f"{path['rows']:,}", f"of {summary['events']:,} read: {path['method']}"),
        _check_rejections(summary, []),
    ]


def _check_components(summary: dict[str, Any], result: dict[str, Any]) -> list[Check]:
    explained, count = f"{result['variance_explained']:.1%}", len(result["components"])
    message = " ".join([f"The components explain {explained} of the variance.", *result["notes"]])
    return [
        Check("Variance explained", explained, f"components: {count}", "healthy", message),
        Check("Columns", f"{result['columns']:,}", f"of {result['column_count']:,}"),
        Check("Penalty", f"{result['penalty']:g}", "minimum correlation"),
        _check_rejections(summary, []),
    ]


def _format_metric(value: float | None) -> str:
    if value is None:
        return "n/a"
    if abs(value) >= 1e6:
        return f"{value:.2e}".replace("e+0", "e").replace("e+", "e")
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:#.3g}"


def _check_loss(summary: dict[str, Any]) -> Check:
    recent, title = summary["recent"], _LOSS_TITLES[summary["loss_name"]]
    value, detail = _format_metric(recent["loss"]), "waiting for labels"
    if recent["judged"] < _MIN_LABEL_COUNT:
        if expected := summary.get("expected"):
            value, detail = f"≈ {_format_metric(expected['log_loss'])}", "estimated from scores"
        message = f"{recent['judged']} labels received; evaluation needs {_MIN_LABEL_COUNT}."
        return Check(title, value, detail, "warming_up", message)
    return _compare_with_base_rate(title, recent, "The loss")


def _check_frozen_loss(summary: dict[str, Any]) -> Check | None:
    """Only some events have frozen scores, so a gain that is not significant is inconclusive."""
    if "frozen" not in summary or summary["frozen"]["recent"]["judged"] < _MIN_LABEL_COUNT:
        return None
    check = _compare_with_base_rate(
        "Frozen loss", summary["frozen"]["recent"], "The loss of frozen snapshots"
    )
    return check._replace(state=None) if check.state == "degraded" else check


def _compare_with_base_rate(title: str, recent: dict[str, Any], subject: str) -> Check:
    tile = title, _format_metric(recent["loss"]), f"base rate {_format_metric(recent['base_rate']['loss'])}"
    explained, noise = recent["deviance_explained"], _STANDARD_ERRORS * (recent["gain_standard_error"] or 0)
    if explained is None:
        return Check(*tile, "degraded", f"{subject} cannot be compared with the base rate's.")
    if recent["gain"] > noise:
        return Check(*tile, "healthy", f"{subject} is {explained:.0%} below the base rate's.")
    if recent["gain"] < -noise and explained < -0.02:
        return Check(*tile, "unhealthy", f"{subject} is {-explained:,.0%} above the base rate's.")
    return Check(*tile, "degraded", f"{subject} is not significantly below the base rate's.")


def _check_accuracy(summary: dict[str, Any]) -> Check:
    titles, recent = {"auc": "AUC", "error_rate": "Error rate", "rmse": "RMSE"}, summary["recent"]
    key = next(key for key in titles if key in summary)
    state: State = "warming_up" if recent["judged"] < _MIN_LABEL_COUNT else "healthy"
    return Check(titles[key], _format_metric(recent[key]), f"overall {_format_metric(summary[key])}", state)


def _check_calibration(recent: dict[str, Any], task: str) -> Check:
    if recent["judged"] < _MIN_LABEL_COUNT:
        return Check("Calibration", "n/a", "waiting for labels", "warming_up")
    if task == "classes":
        error, tolerance, std = recent["calibration_error"], 0.1, 0.5
        value, detail = f"{error:.1%}", "calibration error"
        message = f"The model's confidence differs from its accuracy by {error:.0%}."
    else:
        predicted, observed, std = (recent[key] or 0.0 for key in ("mean_prediction", "mean_label", "rmse"))
        error, tolerance = abs(predicted - observed), 0.1 * observed
        value, detail = _format_metric(recent["calibration"]), "predicted / observed"
        if task == "number":  # The mean label may be near 0, which makes a ratio meaningless.
            value, detail, tolerance = f"{predicted - observed:+.3g}", "predicted - observed", 0.2 * std
        message = f"Predictions average {_format_metric(predicted)}, labels {_format_metric(observed)}."
    if error > max(tolerance, _STANDARD_ERRORS * std / math.sqrt(recent["judged"])):
        return Check("Calibration", value, detail, "degraded", message)
    return Check("Calibration", value, detail)


def _check_drift(drift: dict[str, Any], *, is_enabled: bool) -> Check:
    if not is_enabled:
        return Check("Drift", "Off", "not checked", "not_checked", "drift.enabled is false.")
    if not (incidents := drift["open_incidents"]):
        if drift["warming_up"]:
            message = "The drift monitor is still collecting its reference windows."
            return Check("Drift", "n/a", "not checked yet", "not_checked", message)
        return Check(
            "Drift", "0 open", f"{drift['incidents']} closed", "healthy", "No drift incident is open."
        )
    names = ", ".join(incident["feature"] or incident["kind"] for incident in incidents)
    message = " ".join(incident["message"] for incident in incidents[:2])
    return Check("Drift", f"{len(incidents)} open", names, "degraded", message)


def _check_rejections(summary: dict[str, Any], recent_samples: list[dict[str, Any]]) -> Check:
    """Prefer `recent_samples` to the totals, in which a burst would be diluted and would never expire."""
    events, rejected = (
        sum(each[key] for each in recent_samples or [summary]) for key in ("events", "rejected")
    )
    fraction, detail = rejected / events if events else 0.0, f"{summary['rejected']:,} in total"
    if fraction > _MAX_REJECTED_FRACTION:
        state: State = "unhealthy" if fraction > 0.5 else "degraded"
        return Check("Rejected", f"{fraction:.1%}", detail, state, f"{fraction:.0%} of records are rejected.")
    return Check("Rejected", f"{fraction:.1%}", detail)


def _check_duplicates(summary: dict[str, Any]) -> Check | None:
    if not (count := summary.get("duplicates")):
        return None
    check = Check("Duplicates", f"{count / summary['events']:.1%}", f"{count:,} repeated ids")
    if is_frequent(count, summary["events"]):
        return check._replace(state="degraded", message=describe_duplicates(count))
    return check


def _check_label_join(join: dict[str, Any], expected: dict[str, Any] | None) -> Check:
    value = f"{join['pending']:,}"
    if join["outage"]:
        return Check("Pending", value, "label outage", "no_labels", "Events arrive, but labels have stopped.")
    if expected and join["pending"]:
        return Check("Pending", value, f"estimated loss ≈ {_format_metric(expected['log_loss'])}")
    return Check("Pending", value, "events without a label yet")


def _check_throughput(data: DashboardData, now: float) -> Check:
    summary, history = data["summary"], data["throughput_history"]
    samples, last_minute = history[-5:], history[-_MAX_LAG_SECONDS:]
    if is_stalled(data, now):
        message = f"The engine has not reported for {now - data['update_time']:.0f} seconds."
        return Check("Events/s", "0", "stalled", "unhealthy", message)
    if data["mode"] != "live" or not samples:
        title, value, detail = "Events", f"{summary['events']:,}", f"{summary['learned']:,} learned"
    else:
        rate = sum(sample["events"] for sample in samples) / sum(sample["seconds"] for sample in samples)
        title, value, lag = "Events/s", f"{rate:,.0f}", data["lag"]
        detail = f"{summary['events']:,} in total" if lag is None else f"lag {lag:,}"
        if rate and lag and lag > _MAX_LAG_SECONDS * rate:
            return Check(title, value, detail, "degraded", f"The run is {lag / rate:,.0f} seconds behind.")
        if sum(bool(sample["lag"] and not sample["events"]) for sample in last_minute) == _MAX_LAG_SECONDS:
            return Check(
                title, value, detail, "degraded", f"The lag is {lag:,} events, but none is being read."
            )
    if data["paused"]:
        return Check(title, value, "learning is paused", "degraded", "Learning is paused. Scoring continues.")
    return Check(title, value, detail)
