"""Validates `kafka.options`, expands its environment variables, and connects the configured client."""

import os
import re
from collections.abc import Mapping
from typing import Any

from tidemill.errors import UsageError
from tidemill.kafka.clients.protocol import Client, ClientConfig
from tidemill.settings.base import parse_duration
from tidemill.settings.operations import KafkaSettings

_VARIABLE = re.compile(r"\$\{(\w+)\}")
_SECRET_KEY = re.compile(r"password|secret|token|pem|jaas|user.info|sasl.oauthbearer.config")

# The names of both clients, with dots in place of underscores.
_RESERVED_KEYS_BY_REASON = {
    "use --brokers": ("bootstrap.servers", "metadata.broker.list"),
    "each run derives its own from its run id": ("transactional.id", "group.id", "group.instance.id"),
    "use kafka.start and kafka.on_gap": ("auto.offset.reset",),
    "exactly-once depends on tidemill's value": (
        "acks",
        "request.required.acks",
        "enable.idempotence",
        "isolation.level",
        "enable.auto.commit",
        "auto.commit.enable",
        "enable.auto.offset.store",
        "enable.partition.eof",
        "allow.auto.create.topics",
        "delivery.report.only.error",
    ),
}


def expand_variables(section: str, options: Mapping[str, Any]) -> dict[str, Any]:
    """Replace each `${NAME}` in `options` by that environment variable. Errors name `section`."""
    try:
        return {
            key: _VARIABLE.sub(lambda match: os.environ[match[1]], value) if isinstance(value, str) else value
            for key, value in options.items()
        }
    except KeyError as error:
        raise UsageError(f"{section} uses the unset environment variable {error.args[0]}.") from None


def connect(brokers: str, settings: KafkaSettings) -> Client:
    """Return a client once one of `brokers` (comma-separated `host:port`) has responded."""
    for key in settings.options:
        normalized_key = key.replace("_", ".").removeprefix("default.topic.config.").removeprefix("topic.")
        for reason, reserved_keys in _RESERVED_KEYS_BY_REASON.items():
            if normalized_key in reserved_keys:
                raise UsageError(f"kafka.options cannot set {key}: {reason}.")
    options = expand_variables("kafka.options", settings.options)
    secret_keys = (key for key in options if _SECRET_KEY.search(key) or options[key] != settings.options[key])
    secrets = [str(options[key]) for key in secret_keys]
    config = ClientConfig(brokers, parse_duration(settings.timeout), options, secrets)
    if settings.client == "confluent":
        from tidemill.kafka.clients.confluent import ConfluentClient

        return ConfluentClient(config)
    from tidemill.kafka.clients.kafka_python import KafkaPythonClient

    return KafkaPythonClient(config)
