"""The names of the columns that `aggregates.keys` adds to each event."""

from collections.abc import Collection

from tidemill.settings import Settings
from tidemill_models.features.options import is_listed_column
from tidemill_models.features.tables import get_column_key


def list_aggregate_names(settings: Settings) -> list[str]:
    """Return names such as `card:count_1h`, in the order of the features of `KeyHistory`.

    They have no dots, so that no setting reads them as fields nested in a column.
    """
    aggregates = settings.aggregates
    measures = ["count", "label_sum", "label_rate", *(f"{name}_ratio" for name in aggregates.values)]
    features = [
        "seconds_since_last",
        *(f"{name}_{life}" for name in measures for life in aggregates.half_lives),
    ]
    keys = ["+".join(columns) or "all" for columns in aggregates.key_columns]
    return [f"{key}:{feature}".replace(".", "_") for key in keys for feature in features]


def list_derived_names(settings: Settings, keys: Collection[str]) -> list[str]:
    """Return the names of the aggregates that read a column in `keys`."""

    def is_retained(names: list[str]) -> bool:
        return not any(is_listed_column(get_column_key(name), keys) for name in names)

    aggregates = settings.aggregates
    update = {
        "keys": list(filter(is_retained, aggregates.key_columns)),
        "values": [name for name in aggregates.values if is_retained([name])],
    }
    retained = list_aggregate_names(
        settings.model_copy(update={"aggregates": aggregates.model_copy(update=update)})
    )
    return [name for name in list_aggregate_names(settings) if name not in retained]


def list_aggregate_inputs(settings: Settings) -> list[tuple[str, str]]:
    """Return the setting and the name of each column that the aggregates read."""
    keys = [("aggregates.keys", name) for columns in settings.aggregates.key_columns for name in columns]
    return [*keys, *(("aggregates.values", name) for name in settings.aggregates.values)]
