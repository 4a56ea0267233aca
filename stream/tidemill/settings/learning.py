"""The settings of the data, the models and their evaluation."""

import re
from typing import TYPE_CHECKING, Annotated, Any, Literal, TypeAlias

from pydantic import AfterValidator, BeforeValidator, Field, ValidationInfo, field_validator, model_validator

from tidemill.settings.base import (
    ColumnNames,
    DateOrder,
    Duration,
    Section,
    flatten_table_keys,
    parse_duration,
    split_names,
)

if TYPE_CHECKING:
    from tidemill_models.types import Task


_FLATTEN = BeforeValidator(flatten_table_keys)


class DataSettings(Section):
    """The roles of the columns. Names are case-insensitive."""

    label: str | None = None
    """The column to predict. `--label` sets it."""
    id: str | None = None
    """The column that identifies an event. It is copied to the predictions, and repeats are counted."""
    time: str | None = None
    """The column with the event's time, as ISO 8601 text, a timestamp or an epoch number. Never a feature."""
    time_format: str | None = None
    """The format of `data.time`: a `strptime` pattern such as `%y%m%d%H`, a spreadsheet's `serial`, or
    `epoch`."""
    weight: str | None = None
    """The column with each row's weight. Never a feature."""
    served_prediction: str = "served_prediction"
    """The column with the score that the caller used. It is evaluated as `served`. Never a feature."""
    ignore: ColumnNames = Field(default_factory=list)
    """Columns not to learn from."""
    features: ColumnNames | None = None
    """If set, the only columns to learn from. The summary reports the others."""
    categorical: ColumnNames = Field(default_factory=list)
    """Columns that are categories even when they look like numbers."""
    numeric: ColumnNames = Field(default_factory=list)
    """Columns that are numbers, and lists that are vectors, whatever their first values."""
    dates: Annotated[dict[str, DateOrder], _FLATTEN] = Field(default_factory=dict)
    """Columns of dates not in ISO 8601, each `day-first` or `month-first`. A replay infers them."""
    text: ColumnNames = Field(default_factory=list)
    """Columns to split into words and pairs of words."""
    keep: ColumnNames = Field(default_factory=list)
    """Columns to copy to the predictions."""
    keep_types: Annotated[dict[str, Literal["float", "integer", "text"]], _FLATTEN] = Field(
        default_factory=dict
    )
    """The types of the columns in `data.keep`: `float`, `integer` or `text`. A replay infers them."""
    sensitive: ColumnNames = Field(default_factory=list)
    """Fields, at any depth, that are learned from but whose values and keys are never stored or shown."""
    positive: str | int | float | bool | None = None
    """The positive label, if it is not 1, true or yes. Any other label is then negative."""
    holdout: float = Field(default=0.0, ge=0, lt=1)
    """The fraction of events, chosen by a hash of the id or the row, that is evaluated but never learned."""


class FeatureSettings(Section):
    """How columns become features."""

    bits: int = Field(default=22, ge=4, le=28)
    """The model has 2^bits slots of 32 bytes."""
    crosses: list[tuple[str, str]] = Field(default_factory=list, max_length=1000)
    """Pairs of columns whose combinations are features too."""
    numeric: Literal["additive", "linear"] = "additive"
    """Whether a number gets a curve beside its linear term."""


def _parse_key(value: Any) -> Any:
    return value[0] if isinstance(value, list | tuple) and len(value) == 1 else value


_Key = Annotated[str | Annotated[list[str], Field(max_length=8)], BeforeValidator(_parse_key)]
_Durations = Annotated[list[Duration], BeforeValidator(split_names)]


class AggregateSettings(Section):
    """Features from the history of each key, which decay in event time."""

    keys: Annotated[list[_Key], BeforeValidator(split_names)] = Field(default_factory=list, max_length=32)
    """Columns, or lists of columns, to keep history for. The empty list is one key for all events."""
    values: ColumnNames = Field(default_factory=list, max_length=16)
    """Numeric columns to compare with their mean for each key."""
    half_lives: _Durations = Field(default=["1h", "1d", "7d", "30d"], min_length=1, max_length=8)
    """The ages at which an event counts half."""
    max_keys: int = Field(default=5_000_000, ge=64, le=2**30)
    """The maximum number of values, over all keys. The least recently seen eighth is then evicted."""
    keep: bool = False
    """Whether to copy every aggregate to the predictions. `data.keep` can name single ones."""

    @property
    def key_columns(self) -> list[list[str]]:
        return [[key] if isinstance(key, str) else key for key in self.keys]


Penalty = Annotated[float, Field(ge=0)]


Target: TypeAlias = Literal["binary", "classes", "number", "none"]

MAIN = "main"
"""The name of the model that the `model` and `sampler` sections describe."""


class StoredClassName(str):
    """A class name that comes from a snapshot, which is imported only if the user trusts the snapshot."""


def _mark_class_names(value: Any) -> Any:
    if isinstance(value, list):
        return [_mark_class_names(item) for item in value]
    if not isinstance(value, dict):
        return value
    return {
        key: StoredClassName(item) if key == "class" and isinstance(item, str) else _mark_class_names(item)
        for key, item in value.items()
    }


def _mark_if_stored(value: Any, info: ValidationInfo) -> Any:
    if info.context != "snapshot":
        return value
    return StoredClassName(value) if isinstance(value, str) else _mark_class_names(value)


_MARK_IF_STORED = AfterValidator(_mark_if_stored)


class ModelSettings(Section):
    """The learner."""

    kind: Literal[
        "logistic", "linear", "poisson", "softmax", "svm", "fm", "boosted", "river", "sklearn", "path"
    ] = "logistic"
    """The model and its loss. Only a challenger can be a `path`."""
    l1: Penalty | Annotated[list[Penalty], Field(min_length=1, max_length=16)] | Literal["auto"] = 0.0
    """The lasso penalty on glmnet's scale. A list, or `auto`, selects the sparsest adequate candidate."""
    l2: Penalty = 0.0
    """The ridge penalty on glmnet's scale."""
    target: Literal["auto", "binary", "classes", "number", "none"] = "auto"
    """What `fm`, `boosted`, `river` and `sklearn` predict. `auto` follows the class name, else `binary`."""
    factors: int = Field(default=8, ge=1, le=64)
    """The length of each feature's vector in `fm`."""
    trees: int = Field(default=100, ge=1, le=2000)
    """The number of trees in `boosted`."""
    max_classes: int = Field(default=64, ge=2, le=1024)
    """The maximum number of classes for `softmax` or an estimator. Rows of further classes are rejected."""
    error_bars: Literal["none", "bootstrap", "divide"] = "none"
    """Adds `lower` and `upper`, a 95% interval, from the online bootstrap or from disjoint parts."""
    replicas: int = Field(default=10, ge=2, le=64)
    """The number of models behind the error bars."""
    class_: Annotated[str | None, _MARK_IF_STORED] = Field(default=None, alias="class")
    """For `river` and `sklearn`, the dotted name of the estimator's class."""
    params: Annotated[dict[str, Any], _MARK_IF_STORED] = Field(default_factory=dict)
    """The estimator's arguments. Write an object among them as a table of `class` and `params`."""
    transforms: Annotated[list[dict[str, Any]], _MARK_IF_STORED] = Field(default_factory=list, max_length=16)
    """Transformers to pass the inputs through before the estimator, each a table of `class` and `params`."""
    inputs: int = Field(default=256, ge=1, le=20_000)
    """The maximum number of an estimator's inputs: the numbers, and the common values of other columns."""
    batch_rows: int = Field(default=32, ge=1, le=10_000)
    """The rows in each call of scikit-learn's `partial_fit`."""
    calibrate: bool = True
    """Whether to calibrate an estimator's probabilities online."""

    @property
    def is_adapter(self) -> bool:
        return self.kind in ("river", "sklearn")

    @property
    def resolved_target(self) -> Target:
        """The target, inferred from the class name so that reading a snapshot imports no class."""
        if self.target != "auto":
            return self.target
        name = self.class_ or ""
        if re.search(r"(Regressor|(?<!Logistic)(?<!Softmax)Regression)$", name):
            return "number"
        return "none" if re.search(r"\.(cluster|decomposition|anomaly)\.", name) else "binary"

    @property
    def task(self) -> "Task":
        """The type of label that the model predicts."""
        if self.kind == "poisson":
            return "count"
        if self.kind == "softmax":
            return "classes"
        target = self.resolved_target
        return "number" if self.kind == "linear" or target == "none" else target


class SamplerSettings(Section):
    """Which labelled rows the model learns from."""

    kind: Literal["none", "case-control", "local"] = "none"
    """Every row, every positive and a fraction of the negatives, or rows by the error of a pilot model."""
    c: float = Field(default=3.0, gt=0)
    """`local` keeps a row with probability c times the pilot's error."""
    negatives_per_positive: float = Field(default=1.0, gt=0)
    """The target class ratio of `case-control`."""
    pilot: Literal["moving", "frozen"] = "moving"
    """Whether the pilot of `local` is the current model, or is frozen at the end of the warm-up."""
    warm_up: int = Field(default=1000, ge=0)
    """Every row is kept until this many have been learned."""


class ChallengerSettings(Section):
    """A further model on the same events."""

    model: ModelSettings = Field(default_factory=ModelSettings)
    sampler: SamplerSettings = Field(default_factory=SamplerSettings)
    ignore: ColumnNames | None = None
    """If set, replaces `data.ignore` for this model."""
    crosses: list[tuple[str, str]] | None = Field(default=None, max_length=1000)
    """If set, replaces `features.crosses` for this model."""
    promote: bool = False
    """Whether it replaces the champion once its loss is significantly lower."""
    min_gain: float = Field(default=0.005, ge=0, lt=1)
    """The relative reduction of the champion's loss that a promotion requires."""
    time_share: float = Field(default=0.25, gt=0, le=1)
    """On Kafka, the fraction of the time that an estimator or a path may use. It skips the other rows."""
    refit_every: int = Field(default=20_000, ge=100)
    """For `path`, the labelled rows between fits."""

    @model_validator(mode="before")
    @classmethod
    def _expand_short_keys(cls, given: Any) -> Any:
        """Expand `kind` to `model.kind`, `c` to `sampler.c`, and so on."""
        if not isinstance(given, dict):
            return given
        nested = dict(given)
        for section, fields in (("model", ModelSettings), ("sampler", SamplerSettings)):
            keys = [field.alias or name for name, field in fields.model_fields.items()]
            short = [key for key in keys if key in nested]
            if short and isinstance(table := nested.get(section, {}), dict):
                nested[section] = table | {key: nested.pop(key) for key in short}
        return nested


class SampleSettings(Section):
    """The bounded sample of the whole stream that snapshots hold."""

    size: int = Field(default=20_000, ge=0)
    """The maximum number of rows to keep. 0 keeps none."""
    max_cells: int = Field(default=2_000_000, ge=1)
    """The maximum number of non-null values to keep, which lowers the size for wide rows."""


class EngineSettings(Section):
    """Batching, checkpointing and randomness."""

    batch_size: int = Field(default=24_000, ge=1, le=1_000_000)
    """The maximum number of events in a step. It changes speed and memory, never a result."""
    snapshot_every: Annotated[int, Field(ge=1)] | Duration = "60s"
    """A duration or a number of events."""
    seed: int = Field(default=0, ge=0, lt=2**62)
    """The seed of every random choice."""


class LabelSettings(Section):
    """The join of events with delayed labels."""

    window: Duration | None = None
    """How long an event waits for its label, in event time: `30s`, `1h`, `45d`. `--labels` requires it.
    `off` drops the join that `--from` would inherit."""
    default: str | int | float | bool | None = None
    """The label of an event that got none, or `skip` not to learn from it. `--labels` requires it."""
    value: str | int | float | bool | None = None
    """The label of a label record that has no label column, such as 1 for a topic of clicks."""
    duplicates: Literal["first", "last"] = "first"
    """Which of several labels for one event counts. A `skip` withdraws the event either way."""
    early_learning: bool = True
    """Whether `logistic` and `boosted` also learn before the window closes, if there is a default class."""
    horizons: _Durations = Field(default_factory=list, max_length=8)
    """Durations within the window. `7d` adds `prediction_7d`, the probability of a label by then."""
    outage: Literal["hold", "release"] = "hold"
    """Whether windows stay open during a label outage: a gap far longer than the label rate explains."""
    max_labels: int = Field(default=20_000_000, ge=1, le=2**30)
    """The maximum number of buffered labels. The oldest are evicted, and their events are not learned."""
    max_pending: int = Field(default=100_000_000, ge=1)
    """The maximum number of pending events. The oldest are evicted without being learned."""
    memory_mb: int = Field(default=16, ge=1)
    """The megabytes of pending events to keep in memory. The rest are spilled to the run directory."""

    @field_validator("window", mode="before")
    @classmethod
    def _parse_off(cls, value: object) -> object:
        return None if value == "off" else value

    @property
    def horizon_seconds(self) -> dict[str, float]:
        """The seconds of each horizon, by the name of its column."""
        return {
            f"prediction_{horizon.replace(' ', '')}": parse_duration(horizon) for horizon in self.horizons
        }


class EvaluationSettings(Section):
    """Prequential evaluation."""

    window: int = Field(default=20_000, ge=10)
    """The number of labelled events behind the `recent` metrics."""
    false_positive_cost: float = Field(default=1.0, gt=0)
    """The cost of a false positive. The reported `threshold` minimises the total cost."""
    false_negative_cost: float = Field(default=1.0, gt=0)
    """The cost of a false negative."""
    alert_rate: float | None = Field(default=None, gt=0, lt=1)
    """A review budget, as a fraction of events. It adds the column `alert`, and `alerts` to the summary."""


class DriftSettings(Section):
    """Drift scores and incidents."""

    enabled: bool = True
    """Whether to monitor drift."""
    window: int = Field(default=2000, ge=100, le=1_000_000)
    """The number of events in each test window."""
    persistence: int = Field(default=3, ge=2, le=16)
    """The number of consecutive windows in which a change must be detected."""
    watched: float = Field(default=0.125, gt=0, le=1)
    """The fraction of events whose columns are counted. Raise it if you shorten the window."""
    threshold: float = Field(default=0.1, gt=0)
    """The minimum population stability index that opens an incident. A shift of 0.32 sd scores about 0.1."""
    significance: float = Field(default=1e-06, gt=0, lt=1)
    """The level of each window's tests, which is divided among the columns."""
    settle: int = Field(default=10, ge=1, le=1_000_000)
    """The windows after which a lasting change becomes the new reference and its incident closes."""
    max_columns: int = Field(default=2000, ge=1, le=20_000)
    """The maximum number of columns to monitor. The summary counts the others."""
