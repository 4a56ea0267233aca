"""The information criteria of a path, and the model that `path.choose` selects."""

import numpy as np
from scipy import sparse

from tidemill.paths.dataset import Dataset
from tidemill.settings.paths import PathSettings
from tidemill_models.features.rows import Kind
from tidemill_models.paths.criteria import Criteria, count_effective_rows
from tidemill_models.paths.features import MAIN_EFFECT
from tidemill_models.paths.path import Path
from tidemill_models.paths.resampling import Validation
from tidemill_models.types import I64


def count_rows(dataset: Dataset, path: Path) -> float:
    """Return the effective sample size of `dataset`, which is its row count if the weights are equal."""
    response, margins = dataset.response, None
    if response.loss == "logistic" and np.ptp(response.weights) > 0:
        margins = path.models.compute_margins(dataset.matrix, len(path.penalties) - 1)
    return dataset.effective_row_count or count_effective_rows(response, margins)


def compute_criteria(dataset: Dataset, path: Path, row_count: float) -> Criteria | None:
    """Return the criteria of each model of `path`, or None if the loss is not a likelihood."""
    if (loss := dataset.response.loss) == "hinge":
        return None
    return Criteria.from_deviances(loss, path.deviances, _count_parameters(dataset, path), row_count)


def choose_model(
    settings: PathSettings,
    path: Path,
    validation: Validation | None,
    criteria: Criteria | None,
    row_count: float,
) -> int:
    """Return the index in `path` of the model that `settings.choose` names."""
    if criteria and settings.choose in ("aic", "bic"):
        values, nonzeros = getattr(criteria, settings.choose), np.diff(path.models.coefficients.indptr)
        if len(path.models.features) + 1 >= row_count:
            # The likelihood is unbounded as a model approaches interpolation of the rows.
            values = np.where(2 * nonzeros <= row_count, values, np.inf)
        return int(np.argmin(values))
    if validation is None:
        return len(path.penalties) - 1
    return validation.minimum_index if settings.choose == "minimum" else validation.one_standard_error_index


def _count_parameters(dataset: Dataset, path: Path) -> I64:
    """Count the intercept and the non-zeros, less one for each category that has all its levels."""
    vocabulary, (features, _, coefficients) = dataset.vocabulary, path.models
    level_counts = np.array(
        [len(column.suffixes) if column.kind == Kind.CATEGORY else -1 for column in vocabulary.columns]
    )
    main_effects = np.flatnonzero(features["second"] == MAIN_EFFECT)
    entries = (
        np.ones(len(main_effects)),
        (main_effects, vocabulary.column_indices[features["first"][main_effects]]),
    )
    active_counts = (coefficients != 0) @ sparse.csr_array(entries, (len(features), len(level_counts)))
    active_counts.data = active_counts.data == level_counts[active_counts.indices]
    return np.asarray(1 + np.diff(coefficients.indptr) - active_counts.sum(axis=1))
