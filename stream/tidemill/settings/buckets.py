"""The delay buckets of early learning, which follow from the settings."""

from tidemill.errors import UsageError
from tidemill.settings import Settings
from tidemill.settings.base import parse_duration
from tidemill.settings.learning import ModelSettings, SamplerSettings

_DAY_SECONDS = 86400.0
_WINDOW_FRACTION = 0.25
_MIN_EDGE_RATIO = 2.0


def supports_early_learning(model: ModelSettings, sampler: SamplerSettings) -> bool:
    """Hazards are unpenalised logistic models of every row, so they would defeat other kinds of model."""
    is_plain = not (model.l1 or model.l2) and model.error_bars == "none" and sampler.kind == "none"
    return model.kind in ("logistic", "boosted") and model.task == "binary" and is_plain


def get_bucket_edges(settings: Settings) -> list[float]:
    """Return the end, in seconds, of each bucket before the last. There are none without early learning."""
    labels = settings.labels
    if obstacle := _find_obstacle(settings):
        if labels.horizons:
            raise UsageError(f"labels.horizons needs {obstacle}.")
        return []
    window = parse_duration(str(labels.window))
    if any(seconds > window for seconds in labels.horizon_seconds.values()):
        raise UsageError(f"Each of labels.horizons must be within labels.window={labels.window}.")
    edges = set(labels.horizon_seconds.values()) - {window}
    for edge in (window * _WINDOW_FRACTION, min(window * _WINDOW_FRACTION, _DAY_SECONDS)):
        if all(max(edge / other, other / edge) >= _MIN_EDGE_RATIO for other in edges):
            edges.add(edge)
    return sorted(edges)


def disable_early_learning(settings: Settings, cause: str) -> Settings:
    """Return `settings` without early learning, or raise if they have horizons, which `cause` prevents."""
    if settings.labels.horizons:
        raise UsageError(f"labels.horizons cannot be used {cause}.")
    labels = settings.labels.model_copy(update={"early_learning": False})
    return settings.model_copy(update={"labels": labels})


def _find_obstacle(settings: Settings) -> str | None:
    labels = settings.labels
    if labels.window is None or labels.default is None or str(labels.default).strip().casefold() == "skip":
        return "late labels, with a class as labels.default"
    if not labels.early_learning:
        return "labels.early_learning=true"
    if labels.duplicates == "last":
        return "labels.duplicates=first, since a later label could replace one that was learned"
    if not supports_early_learning(settings.model, settings.sampler):
        return "a binary model.kind=logistic or boosted, with no penalty, sampler or error bars"
    return None
