"""Everything that the dashboard and Prometheus show, as JSON values.

It is copied from the run on the engine's thread and never modified, so any thread may read it.
"""

from pathlib import Path

from tidemill.protocols import RunReader
from tidemill.runtime.frozen import FrozenRun, get_model_kind
from tidemill.steps import JsonObject

DashboardData = JsonObject

TOP_FEATURE_COUNT, CURVE_COUNT, DRIFT_FEATURE_COUNT = 16, 6, 50


def get_overview(run: RunReader, directory: Path) -> DashboardData:
    """Return the run's identity and counts."""
    settings, summary, join_usage = run.settings, run.get_summary(), run.get_join_usage()
    return {
        "name": directory.resolve().name,
        "label": settings.data.label,
        "model": get_model_kind(settings, summary).rpartition(".")[2],
        "supervised": bool(settings.data.label or join_usage),
        "is_drift_enabled": settings.drift.enabled,
        "decisions": settings.evaluation.model_dump(exclude={"window"}),
        "summary": summary,
        "version": summary["model_version"],
        "paused": summary["paused"],
        "join": summary.get("labels", {}) | join_usage or None,
    }


def get_charts(run: RunReader) -> DashboardData:
    return run.get_charts(DRIFT_FEATURE_COUNT)


def get_feature_effects(run: RunReader) -> DashboardData:
    predictor = run.get_predictor()
    return {
        "top_features": predictor.get_top_features(TOP_FEATURE_COUNT),
        "curves": predictor.get_curves(CURVE_COUNT),
    }


def count_nonzeros(run: RunReader) -> DashboardData:
    """This scans the weight table."""
    return {"nonzeros": run.get_predictor().count_nonzeros()}


def get_run_data(run: FrozenRun) -> DashboardData:
    """Return the part of a stored `run`'s data that can change while its snapshot is served."""
    state = run.read_run_state()
    return {"run_state": state and state._asdict(), "hold_reason": run.hold_reason}


def get_snapshot_data(run: FrozenRun) -> DashboardData:
    """Return the data of the snapshot of `run`, for the report and the scoring server."""
    times = {"update_time": run.header.time, "last_snapshot": run.header.time}
    parts = (
        get_overview(run, run.directory) | get_charts(run) | get_feature_effects(run) | count_nonzeros(run)
    )
    return parts | times | {"path": run.path_plots or None, "mode": "snapshot", "throughput_history": []}
