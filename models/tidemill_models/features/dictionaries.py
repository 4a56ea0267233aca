"""Prepares dictionary-encoded category columns, so that the encoder hashes each distinct string once."""

from typing import Any

import numpy as np
import pyarrow as pa

from tidemill_models.features.parsing import get_buffers
from tidemill_models.features.regular import hash_dictionary
from tidemill_models.types import U32


class DictionaryHasher:
    """Keeps the tokens of the dictionaries in the last table, which the next slice of a chunk shares."""

    def __init__(self) -> None:
        self._previous: dict[tuple[int, int, int], tuple[pa.Array, U32, int]] = {}
        self._current: dict[tuple[int, int, int], tuple[pa.Array, U32, int]] = {}

    def start_table(self) -> None:
        self._previous, self._current = self._current, {}

    def get_buffers(self, column: pa.DictionaryArray, seed: int, keep_alive: list[Any]) -> tuple[int, ...]:
        """Return the `BUFFERS` record of the category `column`, whose hash has `seed`."""
        if column.null_count == len(column):  # Its dictionary may be empty.
            return get_buffers(column.dictionary_decode(), keep_alive)
        buffers = get_buffers(column, keep_alive)
        dictionary, (offsets, text) = keep_alive[-1], buffers[4:6]
        # A cached dictionary is kept alive, so no other can have the address of its offsets.
        key = seed, offsets, len(dictionary)
        if (entry := self._previous.get(key)) is None:
            tokens = np.empty(len(dictionary), np.uint32)
            entry = dictionary, tokens, hash_dictionary(offsets, text, seed, tokens)
        self._current[key] = entry
        keep_alive.append(entry)
        return *buffers[:6], entry[2], buffers[7]
