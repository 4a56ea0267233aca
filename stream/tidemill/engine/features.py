"""The columns and the encoders that give one or more models their features."""

from tidemill.labels.delayed_encoder import DelayedEncoder
from tidemill.schema.aggregate_names import list_aggregate_names
from tidemill.schema.columns import ColumnSelector
from tidemill.schema.encoding import build_encoder
from tidemill.settings import Settings
from tidemill_models.features.rows import FeatureArena
from tidemill_models.types import State

_ARENA_HEADROOM, _ARENA_DECAY, _MAX_ARENA_FEATURES = 1.25, 0.9, 1 << 23


def list_feature_variants(settings: Settings) -> dict[str, Settings]:
    """Return, for each challenger with features of its own, `settings` with those features."""
    variants = {}
    for name, challenger in settings.challengers.items():
        overrides = {"data": ("ignore", challenger.ignore), "features": ("crosses", challenger.crosses)}
        if sections := {
            section: getattr(settings, section).model_copy(update={key: value})
            for section, (key, value) in overrides.items()
            if value is not None
        }:
            variants[name] = settings.model_copy(update=sections)
    return variants


class FeatureSet:
    """`delayed_encoders` has one for the events whose windows close, then one for each delay bucket."""

    def __init__(self, settings: Settings, queue_count: int) -> None:
        self.settings, self.encoder = settings, build_encoder(settings)
        self.columns = ColumnSelector(
            settings.data, list_aggregate_names(settings), settings.input.null_values
        )
        self.delayed_encoders = [DelayedEncoder(self.encoder.options) for _ in range(queue_count)]
        self.arena, self._arena_size = FeatureArena(), 0.0

    def start_step(self) -> None:
        """With a join, give a step's new and released events one arena, sized from the recent steps."""
        if self.delayed_encoders:
            self._arena_size = max(self.arena.requested_size, _ARENA_DECAY * self._arena_size)
            self.arena = FeatureArena(min(int(_ARENA_HEADROOM * self._arena_size), _MAX_ARENA_FEATURES))

    def restore_scales(self, state: State) -> None:
        self.encoder.restore_scales(state["encoder"])
        for encoder in self.delayed_encoders:
            encoder.roll_back(self.encoder.get_state())

    def get_state(self) -> State:
        delayed = [encoder.get_state() for encoder in self.delayed_encoders]
        first = delayed[0] if delayed else {"trailing_encoder": None, "trail": None}
        return {"encoder": self.encoder.get_state(), **first, "bucket_encoders": delayed[1:]}

    def set_state(self, state: State) -> None:
        self.encoder.set_state(state["encoder"])
        for encoder, stored in zip(
            self.delayed_encoders, [state, *state.get("bucket_encoders", ())], strict=False
        ):
            encoder.set_state(stored, state["encoder"])
