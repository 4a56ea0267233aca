"""Information criteria, and the sample size that weighted rows are worth."""

from typing import NamedTuple

import numpy as np
from scipy import special

from tidemill_models.paths.losses import Loss, Response, compute_dot
from tidemill_models.types import F64, I64


class Criteria(NamedTuple):
    """Minus twice the log-likelihood plus a cost per parameter, each of shape (models,)."""

    aic: F64
    bic: F64

    @staticmethod
    def from_deviances(loss: Loss, deviances: F64, parameter_counts: I64, row_count: float) -> "Criteria":
        """`deviances` are means. As in statsmodels, a Gaussian model's variance is not a parameter."""
        if loss == "squared":
            deviances = np.log(2 * np.pi * np.maximum(deviances, np.finfo(np.float64).tiny)) + 1
        totals = row_count * deviances
        return Criteria(totals + 2 * parameter_counts, totals + np.log(row_count) * parameter_counts)


def count_effective_rows(response: Response, margins: F64 | None = None) -> float:
    """Return the number of unweighted rows that estimate a mean as precisely as the rows of `response`.

    This is Kish's effective sample size. Given logistic `margins`, each row counts by its squared residual,
    since a case-control sample gives its largest weights to the rows that carry the least information.
    """
    weights, squares = response.weights, np.ones(len(response.weights))
    if margins is not None:
        squares = np.maximum((response.labels - special.expit(margins)) ** 2, 1e-30)
    return float(weights.sum()) * compute_dot(weights, squares) / compute_dot(weights**2, squares)
