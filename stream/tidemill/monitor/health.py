"""The health verdict of a run, which the dashboard and Prometheus both show."""

from typing import Literal, NamedTuple, TypedDict

from tidemill.monitor.checks import State, run_checks
from tidemill.monitor.dashboard_data import DashboardData

Level = Literal["good", "waiting", "warning", "critical"]


class Presentation(NamedTuple):
    status: str
    level: Level


STATES: dict[State, Presentation] = {
    "not_running": Presentation("Not running", "critical"),
    "stopped": Presentation("Stopped", "warning"),
    "no_labels": Presentation("No labels", "critical"),
    "one_class": Presentation("One class", "critical"),
    "unhealthy": Presentation("Unhealthy", "critical"),
    "held_back": Presentation("Held back", "warning"),
    "degraded": Presentation("Degraded", "warning"),
    "warming_up": Presentation("Warming up", "waiting"),
    "not_checked": Presentation("Drift not checked", "waiting"),
    "healthy": Presentation("Healthy", "good"),
}
"""In order of precedence: a cause comes before its symptoms."""
_LEVELS: tuple[Level, ...] = ("critical", "warning", "waiting", "good")


class Health(TypedDict):
    state: State
    conditions: list[State]
    """Every state that applies, starting with `state`. `healthy` applies only if no other does."""
    level: Level
    status: str
    reason: str
    checks: list[dict[str, str]]


def check_health(data: DashboardData, now: float) -> Health:
    """Return the verdict on `data` at Unix time `now`."""
    checks = run_checks(data, now)
    found_states = {check.state for check in checks} - {"healthy"}
    conditions: list[State] = [state for state in STATES if state in found_states] or ["healthy"]
    levels = {state: STATES[state].level for state in STATES}
    faults = [state for state in conditions if levels[state] in ("critical", "warning")]
    messages = (check.message for state in faults or STATES for check in checks if check.state == state)
    return Health(
        state=conditions[0],
        conditions=conditions,
        level=min((levels[state] for state in conditions), key=_LEVELS.index),
        status=STATES[conditions[0]].status,
        reason=" ".join(filter(None, messages)),
        checks=[
            {"title": title, "value": value, "detail": detail, "level": levels[state] if state else "waiting"}
            for title, value, detail, state, _ in checks
        ],
    )
