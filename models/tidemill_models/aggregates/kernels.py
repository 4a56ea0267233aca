"""The row loop of the aggregates: apply the labels that have arrived, emit each key's history, add the event.

A key's record has its clock, which is its latest event's time, and sums that are decayed to the clock.
A pending record maps an event's id to its keys, or holds a label that preceded its event.
"""

import math
from typing import NamedTuple

import numpy as np

from tidemill_models.aggregates.index import KEY, find_slot, prefetch_record, prefetch_slot
from tidemill_models.intrinsics import bits_to_float, float_to_bits
from tidemill_models.jit import inline_kernel, kernel, noinline_kernel
from tidemill_models.types import F64, I32, I64, Bools

CLOCK, FIRST_SUM = 1, 2
"""The fields of a key's record. The sums are in groups, each with one entry for each half-life."""
COUNTS, LABEL_SUMS, FIRST_VALUE_GROUP = range(3)
"""Each value has two groups: its sums, and the counts of the events that had it."""
TIME, EXPIRY, LABEL, HAS_EVENT, FIRST_KEY = range(1, 6)
"""The fields of a pending record. `LABEL` is NaN before a label, and `WITHDRAWN` after a withdrawal."""
WITHDRAWN = -math.inf
NO_KEY = 0
KEY_COUNT, PENDING_COUNT, NEXT_LABEL, EVENT_COUNT = range(4)
"""The entries of `Tables.counters`."""
RECENT_TIME_COUNT = 16

_PREFETCH_ROWS = 6
_MAX_EXPONENT = 700.0


class Tables(NamedTuple):
    records: F64
    slots: I32
    pending: F64
    pending_slots: I32
    counters: I64
    recent_times: F64


class Rules(NamedTuple):
    rates: F64
    """The decay per second, for each half-life."""
    max_keys: int
    max_disorder: float
    """A key's clock that is this far ahead of all recent events was set by a wrong timestamp."""
    window: float
    default_label: float
    uses_last_label: bool


class Events(NamedTuple):
    """Arrays with one entry for each event, in their last dimension."""

    keys: I64
    """Shape (keys, events)."""
    values: F64
    """Shape (values, events), with NaN for a missing one."""
    times: F64
    update_mask: Bools
    labels: F64
    """Those that arrive with their events, or NaN."""
    ids: I64
    """With late labels, the hash of each id, else empty. Likewise the next array."""
    watermarks: F64


class Labels(NamedTuple):
    """Late labels in time order."""

    ids: I64
    times: F64
    values: F64


@inline_kernel
def _get_decay(rate: float, seconds: float) -> float:
    return math.exp(-min(rate * seconds, _MAX_EXPONENT)) if seconds > 0 else 1.0


@inline_kernel
def _advance_clock(record: F64, rates: F64, time: float) -> None:
    if time > record[CLOCK]:
        for life in range(len(rates)):
            decay = _get_decay(rates[life], time - record[CLOCK])
            for field in range(FIRST_SUM + life, len(record), len(rates)):
                record[field] = record[field] * decay if abs(record[field] * decay) > 1e-200 else 0.0
        record[CLOCK] = time


@inline_kernel
def _add_amount(record: F64, rates: F64, group: int, time: float, amount: float) -> None:
    """Add `amount`, decayed from `time` to the clock."""
    for life in range(len(rates)):
        record[FIRST_SUM + group * len(rates) + life] += amount * _get_decay(
            rates[life], record[CLOCK] - time
        )


@inline_kernel
def _emit_features(record: F64, rules: Rules, events: Events, row: int, features: F64) -> None:
    """Write `features[1:, row]`: counts, label sums, label rates and ratios, each for every half-life."""
    life_count = len(rules.rates)
    for life in range(life_count):
        count = record[FIRST_SUM + life]
        features[1 + life, row] = count
        label_sum = record[FIRST_SUM + LABEL_SUMS * life_count + life]
        features[1 + life_count + life, row] = label_sum + rules.default_label * count
        features[1 + 2 * life_count + life, row] = rules.default_label + label_sum / (count + 1)
        for index in range(len(events.values)):
            field = FIRST_SUM + (FIRST_VALUE_GROUP + 2 * index) * life_count + life
            ratio = events.values[index, row] * record[field + life_count] / record[field]
            features[1 + (3 + index) * life_count + life, row] = ratio if math.isfinite(ratio) else math.nan


@noinline_kernel
def _repair_clock(record: F64, recent_times: F64, time: float, max_disorder: float) -> None:
    for recent_time in recent_times:
        if record[CLOCK] <= recent_time + max_disorder:
            return
    record[CLOCK] = time


@inline_kernel
def _start_record(record: F64, key: int, time: float) -> None:
    for field in range(len(record)):
        record[field] = 0.0
    record[KEY], record[CLOCK] = bits_to_float(key), time


@noinline_kernel
def _apply_label(tables: Tables, rules: Rules, entry: F64, value: float) -> None:
    """Give the pending `entry` the label `value`, and add the change to the label sums of its keys."""
    previous = entry[LABEL]
    if previous == WITHDRAWN or not (math.isnan(previous) or value == WITHDRAWN or rules.uses_last_label):
        return
    entry[LABEL] = value
    change = value - rules.default_label if value != WITHDRAWN else 0.0
    change -= 0.0 if math.isnan(previous) else previous - rules.default_label
    for field in range(FIRST_KEY, len(entry) if change and entry[HAS_EVENT] else 0):
        key = float_to_bits(entry[field])
        index = tables.slots[find_slot(tables.records, tables.slots, key)] - 1
        if index >= 0:
            _add_amount(tables.records[index], rules.rates, LABEL_SUMS, entry[TIME], change)


@inline_kernel
def _append_pending(tables: Tables, slot: int, key: int, time: float, expiry: float) -> int:
    index = tables.counters[PENDING_COUNT]
    entry = tables.pending[index]
    entry[KEY], entry[TIME], entry[EXPIRY] = bits_to_float(key), time, expiry
    entry[LABEL], entry[HAS_EVENT] = math.nan, 0.0
    tables.pending_slots[slot] = tables.counters[PENDING_COUNT] = index + 1
    return int(index)


@noinline_kernel
def _release_labels(tables: Tables, rules: Rules, labels: Labels, watermark: float) -> None:
    """Apply the labels from before `watermark`. One with no event waits a window for it."""
    for label in range(tables.counters[NEXT_LABEL], len(labels.ids)):
        if labels.times[label] >= watermark:
            return
        prefetch_slot(tables.pending_slots, labels.ids[min(label + 2, len(labels.ids) - 1)])
        slot, time = find_slot(tables.pending, tables.pending_slots, labels.ids[label]), labels.times[label]
        index = tables.pending_slots[slot] - 1
        if index < 0 or not (
            tables.pending[index, EXPIRY] >= time >= tables.pending[index, TIME] - rules.window
        ):
            index = _append_pending(tables, slot, labels.ids[label], time, time + rules.window)
        _apply_label(tables, rules, tables.pending[index], labels.values[label])
        tables.counters[NEXT_LABEL] += 1


@inline_kernel
def _register_event(tables: Tables, rules: Rules, events: Events, row: int) -> None:
    """Keep the keys of the event in `row` until its window closes, and apply a label that preceded it."""
    time, watermark = events.times[row], events.watermarks[row]
    slot = find_slot(tables.pending, tables.pending_slots, events.ids[row])
    previous = tables.pending_slots[slot] - 1
    is_outlier = watermark > -math.inf and time > watermark + rules.max_disorder
    entry = tables.pending[
        _append_pending(
            tables, slot, events.ids[row], time, (watermark if is_outlier else time) + rules.window
        )
    ]
    entry[HAS_EVENT] = 1.0
    for index in range(len(events.keys)):
        entry[FIRST_KEY + index] = bits_to_float(events.keys[index, row])
    if previous >= 0 and not tables.pending[previous, HAS_EVENT]:
        label = tables.pending[previous]
        if label[EXPIRY] >= max(time, watermark) and label[TIME] <= time + rules.window:
            _apply_label(tables, rules, entry, label[LABEL])


@kernel
def process_events(
    tables: Tables, rules: Rules, events: Events, labels: Labels, start: int, features: F64
) -> int:
    """Fill `features[key, :, row]` from row `start`. Return the first row for which the keys may not fit."""
    records, slots, counters, rates = tables.records, tables.slots, tables.counters, rules.rates
    scratch, last_row = np.empty(records.shape[1]), len(events.times) - 1
    for row in range(start, last_row + 1):
        time, is_update = events.times[row], events.update_mask[row]
        if is_update and counters[KEY_COUNT] + len(events.keys) > rules.max_keys:
            return row
        if len(events.ids):
            prefetch_slot(tables.pending_slots, events.ids[min(row + _PREFETCH_ROWS, last_row)])
            if (
                counters[NEXT_LABEL] < len(labels.ids)
                and labels.times[counters[NEXT_LABEL]] < events.watermarks[row]
            ):
                _release_labels(tables, rules, labels, events.watermarks[row])
        for index in range(len(events.keys)):
            prefetch_slot(slots, events.keys[index, min(row + 2 * _PREFETCH_ROWS, last_row)])
            prefetch_record(records, slots, events.keys[index, min(row + _PREFETCH_ROWS, last_row)])
            key = events.keys[index, row]
            if key == NO_KEY or math.isnan(time):
                for feature in range(features.shape[1]):
                    features[index, feature, row] = math.nan
                continue
            slot = find_slot(records, slots, key)
            is_new = not slots[slot]
            if is_update and is_new:
                _start_record(records[counters[KEY_COUNT]], key, time)
                slots[slot] = counters[KEY_COUNT] = counters[KEY_COUNT] + 1
            record = records[slots[slot] - 1] if is_update else scratch
            if not slots[slot]:
                _start_record(scratch, key, time)
            for field in range(len(scratch) if slots[slot] and not is_update else 0):
                scratch[field] = records[slots[slot] - 1, field]
            if record[CLOCK] > time + rules.max_disorder:
                _repair_clock(record, tables.recent_times, time, rules.max_disorder)
            features[index, 0, row] = math.nan if is_new else max(time - record[CLOCK], 0.0)
            _advance_clock(record, rates, time)
            _emit_features(record, rules, events, row, features[index])
            _add_amount(record, rates, COUNTS, time, 1.0)
            if math.isfinite(events.labels[row]):
                _add_amount(record, rates, LABEL_SUMS, time, events.labels[row])
            for value_index in range(len(events.values)):
                value = events.values[value_index, row]
                if not math.isnan(value):
                    _add_amount(record, rates, FIRST_VALUE_GROUP + 2 * value_index, time, value)
                    _add_amount(record, rates, FIRST_VALUE_GROUP + 2 * value_index + 1, time, 1.0)
        if is_update and not math.isnan(time):
            tables.recent_times[counters[EVENT_COUNT] % RECENT_TIME_COUNT] = time
            counters[EVENT_COUNT] += 1
            if len(events.ids):
                _register_event(tables, rules, events, row)
    return last_row + 1
