"""Settings from environment variables named `TIDEMILL_SECTION__KEY`."""

import os
import re
from typing import Any

from pydantic import create_model

from tidemill.settings.base import flatten_keys

_PREFIX, _DELIMITER = "TIDEMILL_", "__"
_SETTING_VARIABLE = re.compile(r"TIDEMILL_([A-Za-z]+)__\w")


def read_environment() -> dict[str, str]:
    """Return the text of each setting in the environment, by dotted lower-case key. Empty is unset.

    Unknown sections are included, so that validation reports a misspelt name.
    """
    matches = {name: _SETTING_VARIABLE.match(name) for name, text in os.environ.items() if text}
    sections = {name: match[1].lower() for name, match in matches.items() if match}
    if not sections:
        return {}
    from pydantic_settings import BaseSettings, EnvSettingsSource, SettingsConfigDict

    class Environment(BaseSettings):
        model_config = SettingsConfigDict(
            env_prefix=_PREFIX, env_nested_delimiter=_DELIMITER, enable_decoding=False
        )

    fields: dict[str, Any] = dict.fromkeys(sections.values(), (dict[str, Any], ...))
    source = EnvSettingsSource(create_model("Sections", __base__=Environment, **fields))
    # A variable with no delimiter, such as TIDEMILL_MODEL, would otherwise replace a whole section.
    source.env_vars = {name.lower(): os.environ[name] for name in sections}
    return flatten_keys(source())
