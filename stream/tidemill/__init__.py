"""Online learning on Kafka topics and logs.

Each public name is imported on first use, so that importing the package is fast.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from tidemill.api.classifier import Classifier as Classifier
    from tidemill.api.errors import InvalidInput as InvalidInput
    from tidemill.api.jobs import replay as replay
    from tidemill.api.jobs import run as run
    from tidemill.api.model import Model as Model
    from tidemill.api.model import load as load
    from tidemill.api.regressor import Regressor as Regressor
    from tidemill.errors import RunInterruptedError
    from tidemill.errors import TidemillError as TidemillError
    from tidemill.errors import UsageError as UsageError
    from tidemill.settings import Settings as Settings

    Interrupted = RunInterruptedError

_DEFINITIONS = {
    "Classifier": "api.classifier.Classifier",
    "Interrupted": "errors.RunInterruptedError",
    "InvalidInput": "api.errors.InvalidInput",
    "Model": "api.model.Model",
    "Regressor": "api.regressor.Regressor",
    "Settings": "settings.Settings",
    "TidemillError": "errors.TidemillError",
    "UsageError": "errors.UsageError",
    "load": "api.model.load",
    "replay": "api.jobs.replay",
    "run": "api.jobs.run",
}
__all__ = list(_DEFINITIONS)


def __getattr__(name: str) -> Any:
    if name not in _DEFINITIONS:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    module, _, attribute = _DEFINITIONS[name].rpartition(".")
    return getattr(importlib.import_module(f"{__name__}.{module}"), attribute)


def __dir__() -> list[str]:
    return __all__
