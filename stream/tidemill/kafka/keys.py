"""The lossless conversion between message keys and ids, for `kafka.id_from_key`."""

import base64
import contextlib

_PREFIX = b"base64:"


def convert_key_to_id(key: bytes | None) -> str | None:
    """Return a UTF-8 `key` as text, and any other in Base64. Distinct keys give distinct ids."""
    if key is None:
        return None
    if not key.startswith(_PREFIX):
        try:
            return key.decode()
        except UnicodeDecodeError:
            pass
    return (_PREFIX + base64.b64encode(key)).decode()


def restore_key(encoded_id: bytes | None) -> bytes | None:
    """Return the key whose id is `encoded_id`, in UTF-8."""
    if encoded_id and encoded_id.startswith(_PREFIX):
        # A pending event from a replay can have such an id without having had a key.
        with contextlib.suppress(ValueError):
            return base64.b64decode(encoded_id.removeprefix(_PREFIX), validate=True)
    return encoded_id
