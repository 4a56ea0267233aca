"""The report's coefficients, standardised so that features in any unit share one axis."""

from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from tidemill.paths.fitting import Fit
from tidemill_models.paths.design import Design
from tidemill_models.paths.features import CURVE, MAIN_EFFECT, evaluate_features, make_features

MAX_PLOTTED_TERMS = 200
MAX_LISTED_TERMS = 2000


class StandardisedPath(NamedTuple):
    """A term is one feature, or all the knots of one curve. The matrices are CSC shape (penalties, terms)."""

    terms: Any
    """A `FEATURE` record for each term."""
    coefficients: Any
    """On the scale of the inputs. Zero for a curve."""
    standardised: Any
    """A coefficient times its feature's standard deviation, or the standard deviation of a curve."""


def standardise_path(fit: Fit) -> StandardisedPath:
    """Return the terms of `fit`, with the standard deviations that they have in its weighted rows."""
    features, _, coefficients = fit.scales.centre_main_effects(fit.path.models)
    matrix, weights = fit.dataset.matrix, fit.dataset.response.normalise_weights().weights
    coefficients, first, is_knot = coefficients.tocsc(), features["first"], features["second"] == CURVE
    # `fit.scales` measures an indicator about 0, which approximates the standard deviation of a product.
    stds = np.where(
        features["second"] == MAIN_EFFECT,
        np.sqrt(Design.from_csc(matrix).compute_variances(weights))[first],
        fit.scales.get_feature_scales(features),
    )
    curve_columns = np.unique(first[is_knot])
    curve_stds = np.zeros((coefficients.shape[0], len(curve_columns)))
    for index, column in enumerate(curve_columns):
        knots = np.flatnonzero(is_knot & (first == column))
        basis, values = evaluate_features(matrix, features[knots]), coefficients[:, knots].toarray()
        means = weights @ basis
        covariance = (basis.T @ (basis * weights[:, None])).toarray() - np.outer(means, means)
        curve_stds[:, index] = np.sqrt(np.maximum(np.sum(values @ covariance * values, axis=1), 0))
    linear = coefficients[:, np.flatnonzero(~is_knot)]
    return StandardisedPath(
        np.concatenate([features[~is_knot], make_features(curve_columns, CURVE)]),
        sparse.hstack([linear, sparse.csc_array(curve_stds.shape)], format="csc"),
        sparse.hstack([linear * stds[~is_knot], sparse.csc_array(curve_stds)], format="csc"),
    )


def describe_coefficients(fit: Fit) -> dict[str, Any]:
    """Return the plot data of the paths and of the selected model's terms, both by descending magnitude."""
    terms, coefficients, standardised = standardise_path(fit)
    peaks = abs(standardised).max(axis=0).toarray().ravel() if len(terms) else np.zeros(0)
    plotted = _rank_nonzeros(peaks)[:MAX_PLOTTED_TERMS]
    paths = standardised[:, plotted].toarray().T.tolist()
    values, selected = (matrix[[fit.selected_index]].toarray()[0] for matrix in (coefficients, standardised))
    listed = _rank_nonzeros(selected)[:MAX_LISTED_TERMS]
    return {
        "coefficients": [
            {"feature": name, "values": path}
            for name, path in zip(_format_names(fit, terms[plotted]), paths, strict=True)
        ],
        "path_term_count": int(np.count_nonzero(peaks)),
        "selected_terms": [
            {
                "feature": name,
                "coefficient": None if terms["second"][index] == CURVE else float(values[index]),
                "standardised": float(selected[index]),
            }
            for name, index in zip(_format_names(fit, terms[listed]), listed, strict=True)
        ],
        "selected_term_count": int(np.count_nonzero(selected)),
    }


def _rank_nonzeros(values: Any) -> Any:
    """Return the indices of the non-zero `values`, by descending magnitude."""
    return np.argsort(-np.abs(values), kind="stable")[: np.count_nonzero(values)]


def _format_names(fit: Fit, terms: Any) -> list[str]:
    names, columns = fit.vocabulary.get_feature_names(terms), fit.vocabulary.get_column_names(terms["first"])
    return [
        f"{column} (curve)" if second == CURVE else name
        for name, column, second in zip(names, columns, terms["second"], strict=True)
    ]
