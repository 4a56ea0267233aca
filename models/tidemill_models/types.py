"""Array type aliases, the prediction tasks, and the types of saved state."""

from typing import Any, Literal, Protocol, TypeAlias, get_args

import numpy as np
from numpy.typing import NDArray

F64: TypeAlias = NDArray[np.float64]
F32: TypeAlias = NDArray[np.float32]
I64: TypeAlias = NDArray[np.int64]
I32: TypeAlias = NDArray[np.int32]
U64: TypeAlias = NDArray[np.uint64]
U32: TypeAlias = NDArray[np.uint32]
U8: TypeAlias = NDArray[np.uint8]
Bools: TypeAlias = NDArray[np.bool_]

Task: TypeAlias = Literal["binary", "number", "count", "classes"]
"""Binary classification, regression, count regression or multiclass classification."""
TASKS: tuple[Task, ...] = get_args(Task)

State: TypeAlias = dict[str, Any]
"""Nested dicts and lists of JSON values, NumPy arrays without objects, and Arrow tables."""


class Stateful(Protocol):
    """A component that is saved in snapshots."""

    def get_state(self) -> State:
        """Return a state that later updates of the component do not modify."""

    def set_state(self, state: State) -> None:
        """Replace the component's state with `state`, a result of `get_state`."""
