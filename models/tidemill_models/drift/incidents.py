"""Grouping of alarms into one incident per change, and deduplication of incidents across shards."""

import copy
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Literal, NamedTuple, NotRequired, TypeAlias, TypedDict, get_args

from tidemill_models.drift.evidence import Evidence, Histogram
from tidemill_models.types import State

Kind: TypeAlias = Literal["feature", "concept", "label", "prediction"]
KINDS: tuple[Kind, ...] = get_args(Kind)
"""Ordered from cause to effect. An incident takes the first kind among its signals."""

Describer: TypeAlias = Callable[[Kind, str | None], Evidence | None]
"""Returns the evidence for a kind and a column name, or None if that signal is not in the warning state."""

_MAX_OPEN = 3  # While this many incidents are open, further alarms join the newest.
_MAX_CLOSED, _MAX_PUBLISHED, _MAX_MESSAGE_NAMES = 50, 1000, 3
_DEDUPLICATION_ROUNDS = 3  # Rounds (minutes, if live) for which a closed incident still matches duplicates.
_MESSAGES = {
    "feature": "The values of {} changed",
    "concept": "The label depends differently on {}",
    "label": "The distribution of the label changed",
    "prediction": "The predictions changed, though no single column did",
}


class DriftSignal(NamedTuple):
    """One column of one kind of histogram that is in the warning state."""

    kind: Kind
    name: str | None
    is_alarmed: bool
    onset: int  # the `WindowEnd.position` at which the warning started
    score: float
    impact: float

    @property
    def key(self) -> list[str | None]:
        return [self.kind, self.name]


class IncidentRecord(TypedDict):
    """A record of `drift.jsonl`. Label-outage and promotion records have only the required keys."""

    id: NotRequired[int]
    row: int
    state: str
    kind: str
    feature: str | None
    features: list[str]
    effect: float | None
    signals: NotRequired[list[Kind]]
    opened_row: NotRequired[int]
    start_row: NotRequired[int]
    start_time: NotRequired[float | None]
    histograms: NotRequired[list[Histogram]]
    message: str
    outcome: NotRequired[str]
    shard: NotRequired[int]


class _Incident(TypedDict):
    id: int
    kind: Kind
    row: int
    opened_row: int
    onset: int
    effect: float
    impacts: dict[str, list[float]]  # `[impact, score]` by column name
    signals: list[Kind]
    alarms: list[list[str | None]]
    start_row: NotRequired[int]
    start_time: NotRequired[float | None]
    description: NotRequired[str]
    histograms: NotRequired[list[Histogram]]
    end: NotRequired[int]
    outcome: NotRequired[str]


class _PublishedIncident(TypedDict):
    id: int
    kind: str
    features: list[str]
    row: int
    shards: dict[str, int | None]  # each reporting shard's own id for the incident
    closed: int | None  # the round in which it closed


class IncidentTracker:
    """The open and the most recently closed incidents. Onsets within `tolerance` rows are one change."""

    def __init__(self, tolerance: int) -> None:
        self._tolerance = tolerance
        self.counts: dict[str, int] = dict.fromkeys(KINDS, 0)
        self.open: list[_Incident] = []
        self.closed: list[_Incident] = []
        self._alarms: list[list[str | None]] = []

    def update(
        self,
        signals: list[DriftSignal],
        was_reset: Callable[..., bool],
        describe: Describer,
        row: int,
        position: int,
    ) -> list[IncidentRecord]:
        """Apply all current `signals`, and return a record for each incident that opens or closes at `row`.

        `was_reset(kind, name)` is whether a signal's last episode ended by replacing its reference.
        """
        previous_keys = {tuple(key) for key in self._alarms}
        alarms = [signal for signal in signals if signal.is_alarmed]
        new_alarms = [alarm for alarm in alarms if tuple(alarm.key) not in previous_keys]
        self._alarms, opened = [alarm.key for alarm in alarms], []
        for alarm in sorted(new_alarms, key=lambda alarm: (KINDS.index(alarm.kind), alarm.onset)):
            if (incident := self._find_incident(alarm)) is None:
                opened.append(incident := self._open_incident(alarm, signals, row))
            if "outcome" not in incident:
                _add_signal(incident, alarm)
        for incident in opened:
            _store_evidence(incident, describe)
        records, keys = format_incidents(opened), {tuple(key) for key in self._alarms}
        for incident in [each for each in self.open if keys.isdisjoint(map(tuple, each["alarms"]))]:
            causes = [key for key in incident["alarms"] if key[0] == incident["kind"]] or incident["alarms"]
            incident["row"], incident["end"] = row, position
            incident["outcome"] = "settled" if any(was_reset(*key) for key in causes) else "returned"
            self.open.remove(incident)
            self.closed = [incident, *self.closed[: _MAX_CLOSED - 1]]
            records += format_incidents([incident])
        return records

    def refresh_evidence(self, describe: Describer, min_start_row: int) -> None:
        """Update the feature incidents that started from `min_start_row` on, which now have more rows."""
        for incident in self.open:
            if (
                incident["kind"] == "feature"
                and incident.get("start_row", min_start_row - 1) >= min_start_row
            ):
                _store_evidence(incident, describe)

    def merge(self, other: "IncidentTracker") -> None:
        """Take over the incidents of `other`, another shard's tracker, except for duplicates."""
        existing = self.open + self.closed
        for incident in other.open + other.closed:
            if not any(_is_duplicate(incident, each, self._tolerance) for each in existing):
                self.counts[incident["kind"]] += 1
                incident["id"] = sum(self.counts.values())
                (self.closed if "outcome" in incident else self.open).append(incident)
        self.closed = sorted(self.closed, key=lambda incident: -incident["row"])[:_MAX_CLOSED]
        self.counts = {kind: max(count, other.counts[kind]) for kind, count in self.counts.items()}

    def get_state(self) -> State:
        state = {"counts": self.counts, "open": self.open, "closed": self.closed, "alarms": self._alarms}
        return copy.deepcopy(state)

    def set_state(self, state: State) -> None:
        state = copy.deepcopy(state)
        self.counts, self.open, self.closed = state["counts"], state["open"], state["closed"]
        self._alarms = state["alarms"]

    def _find_incident(self, alarm: DriftSignal) -> _Incident | None:
        """Return the incident that `alarm` belongs to. With late labels, it may already be closed."""
        tolerance = self._tolerance
        for incident in self.open + ([] if alarm.kind == "feature" else self.closed):
            delay = alarm.onset - incident["onset"]
            overlaps = delay >= -tolerance and alarm.onset <= incident.get("end", alarm.onset) + tolerance
            is_effect = alarm.kind in ("label", "prediction") or alarm.kind == incident["kind"] == "concept"
            if abs(delay) <= tolerance or (overlaps and (is_effect or alarm.name in incident["impacts"])):
                return incident
        return self.open[-1] if len(self.open) >= _MAX_OPEN else None

    def _open_incident(self, alarm: DriftSignal, signals: list[DriftSignal], row: int) -> _Incident:
        # Include warnings, because a cause can raise its alarm one window later than its effect.
        assigned = {tuple(key) for incident in self.open for key in incident["alarms"]}
        unassigned = [signal for signal in signals if tuple(signal.key) not in assigned]
        related = [signal for signal in unassigned if abs(signal.onset - alarm.onset) <= self._tolerance]
        kind = min((signal.kind for signal in [alarm, *related]), key=KINDS.index)
        self.counts[kind] += 1
        incident: _Incident = {
            "id": sum(self.counts.values()),
            "kind": kind,
            "row": row,
            "opened_row": row,
            "onset": alarm.onset,
            "effect": 0.0,
            "impacts": {},
            "signals": [],
            "alarms": [],
        }
        for signal in related:
            _add_signal(incident, signal)
        self.open.append(incident)
        return incident


class IncidentDeduplicator:
    """Combines the shards' records. An incident opens and closes with the first shard that reports each."""

    def __init__(self, state: State | None = None) -> None:
        state = copy.deepcopy(state) or {"count": 0, "known": []}
        self._count: int = state["count"]
        self._published: list[_PublishedIncident] = state["known"]

    def get_state(self) -> State:
        return copy.deepcopy({"count": self._count, "known": self._published})

    def clear_shard_ids(self) -> None:
        """Discard the per-shard incident ids, because new shards restart their numbering."""
        for incident in self._published:
            incident["shards"] = {}

    def deduplicate(
        self, records: Iterable[tuple[int, IncidentRecord]], round_index: int
    ) -> list[IncidentRecord]:
        """Return the records to publish, from the `(shard, record)` pairs of round `round_index`."""
        oldest = round_index - _DEDUPLICATION_ROUNDS
        recent = [each for each in self._published if each["closed"] is None or each["closed"] >= oldest]
        self._published, unique = recent[-_MAX_PUBLISHED:], []
        for shard, record in records:
            is_open, key = record["state"] == "open", str(shard)
            if incident := self._open(key, record) if is_open else self._close(key, record, round_index):
                unique.append(record | {"id": incident["id"], "opened_row": incident["row"], "shard": shard})
                if "start_row" in record:  # It is in the shard's own row numbering, like `opened_row`.
                    unique[-1]["start_row"] = incident["row"] - (record["opened_row"] - record["start_row"])
        return unique

    def _open(self, shard: str, record: IncidentRecord) -> _PublishedIncident | None:
        kind, features, shards = record["kind"], record.get("features") or [], {shard: record.get("id")}
        incident = _PublishedIncident(
            id=self._count + 1, kind=kind, features=features, row=record["row"], shards=shards, closed=None
        )
        for existing in self._published:
            if shard not in existing["shards"] and _is_duplicate(incident, existing):
                existing["shards"] |= shards
                return None
        self._count += 1
        self._published.append(incident)
        return incident

    def _close(self, shard: str, record: IncidentRecord, round_index: int) -> _PublishedIncident | None:
        for incident in self._published:
            ids = incident["shards"]
            matches = ids.get(shard, -1) == record.get("id") if ids else incident["kind"] == record["kind"]
            if matches and incident["closed"] is None:
                incident["closed"] = round_index
                return incident
        return None


def _is_duplicate(first: Mapping[str, Any], second: Mapping[str, Any], tolerance: int = 0) -> bool:
    """Return whether two shards' incidents are one change. A criterion applies only if both record it.

    The kinds must be equal, the onsets at most `tolerance` rows apart, and the feature lists must intersect.
    """
    features, other_features = set(first.get("features", ())), second.get("features")
    if first["kind"] != second["kind"] or (
        features and other_features and features.isdisjoint(other_features)
    ):
        return False
    return "onset" not in first or bool(abs(first["onset"] - second["onset"]) <= tolerance)


def _add_signal(incident: _Incident, signal: DriftSignal) -> None:
    kind = incident["kind"]
    incident["signals"] = sorted({*incident["signals"], signal.kind}, key=KINDS.index)
    if signal.is_alarmed and signal.key not in incident["alarms"]:
        incident["alarms"].append(signal.key)
    if signal.kind == kind:
        incident["effect"] = max(incident["effect"], signal.score)
    if signal.name is not None and (signal.kind == "feature" or kind != "feature"):
        incident["impacts"].setdefault(signal.name, [signal.impact, signal.score])


def _rank_features(incident: _Incident) -> list[str]:
    return sorted(sorted(incident["impacts"]), key=incident["impacts"].__getitem__, reverse=True)


def _store_evidence(incident: _Incident, describe: Describer) -> None:
    """Store the histograms of the top columns, and the description and start of the first."""
    kind = incident["kind"]
    names = _rank_features(incident)[:_MAX_MESSAGE_NAMES] if kind in ("feature", "concept") else [None]
    found = [(name, evidence) for name in names if (evidence := describe(kind, name))]
    if not found or ("histograms" in incident and len(found) < len(names)):
        return
    name, first = found[0]
    incident.setdefault("start_row", first.start_row)
    incident.setdefault("start_time", first.start_time)
    incident["histograms"] = [evidence.histogram for _, evidence in found if evidence.histogram]
    prefix = f"in {name}, " if len(names) > 1 and first.description else ""
    incident["description"] = prefix + first.description


def format_incidents(incidents: list[_Incident]) -> list[IncidentRecord]:
    """Return the public record of each of `incidents`, with its features by decreasing impact."""
    records = []
    for incident in incidents:
        names, description = _rank_features(incident), incident.get("description")
        omitted = len(names) - _MAX_MESSAGE_NAMES
        name_list = ", ".join(names[:_MAX_MESSAGE_NAMES]) + f" and {omitted} more" * (omitted > 0)
        record: IncidentRecord = {
            "id": incident["id"],
            "row": incident["row"],
            "state": "closed" if "outcome" in incident else "open",
            "kind": incident["kind"],
            "feature": names[0] if names else None,
            "features": names,
            "effect": round(incident["effect"], 6),
            "signals": list(incident["signals"]),
            "opened_row": incident["opened_row"],
            "message": _MESSAGES[incident["kind"]].format(name_list)
            + (f": {description}." if description else "."),
        }
        if "histograms" in incident:
            record["start_row"], record["start_time"] = incident["start_row"], incident["start_time"]
            record["histograms"] = incident["histograms"]
        records.append(record | {"outcome": incident["outcome"]} if "outcome" in incident else record)
    return records
