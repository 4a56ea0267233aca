"""The error for invalid input to a model."""

from tidemill.errors import UsageError


class InvalidInput(UsageError, ValueError):
    """Invalid events, labels or weights. It is a `ValueError`, as scikit-learn expects."""
