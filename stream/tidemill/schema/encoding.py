"""The feature encoder that the `data` and `features` settings describe."""

from tidemill.schema.columns import get_configured_keys
from tidemill.settings import Settings
from tidemill_models.features.encoder import Encoder
from tidemill_models.features.options import EncoderOptions
from tidemill_models.features.tables import get_column_key


def get_encoder_options(settings: Settings) -> EncoderOptions:
    """Translate `settings` to encoder options, with every column name normalised to its key."""
    data, features = settings.data, settings.features
    keys = [name for columns in settings.aggregates.key_columns for name in columns]
    return EncoderOptions(
        additive=features.numeric == "additive",
        categorical=frozenset(map(get_column_key, [*data.categorical, *keys])),
        text=frozenset(map(get_column_key, data.text)),
        numeric=frozenset(map(get_column_key, data.numeric)),
        sensitive=frozenset(map(get_column_key, data.sensitive)),
        crosses=[(get_column_key(left), get_column_key(right)) for left, right in features.crosses],
        configured=get_configured_keys(settings),
    )


def build_encoder(settings: Settings) -> Encoder:
    """Return an untrained encoder for `settings`."""
    return Encoder(get_encoder_options(settings))
