"""Sparse components of named columns, and their tables. The string keys in this module are public names."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from tidemill.errors import TidemillError
from tidemill.paths.vocabulary import Vocabulary
from tidemill.settings.paths import ComponentSettings
from tidemill_models.features.rows import Kind
from tidemill_models.paths.components import Components, ScaledCovariance, fit_components
from tidemill_models.paths.features import make_features
from tidemill_models.types import F64

MAX_COMPONENT_FEATURES = 3000
"""A covariance matrix of this size takes 72 MB."""
_PLOTTED_PENALTIES = (0.0, 0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9)
_MAX_LISTED_LOADINGS = 30


class ComponentAnalysis(NamedTuple):
    """The features that vary, each with its name and its column's, and their scaled covariances."""

    method: str
    feature_names: pa.Array
    column_names: pa.Array
    covariance: ScaledCovariance

    @staticmethod
    def from_moments(
        vocabulary: Vocabulary, means: F64, covariance: F64, *, standardise: bool
    ) -> "ComponentAnalysis":
        """A category's levels form one group. Any other feature is a number, and a group of its own."""
        is_level, is_numeric_column = (
            vocabulary.expand_mask([column.kind == kind for column in vocabulary.columns])
            for kind in (Kind.CATEGORY, Kind.NUMBER)
        )
        has_variance = covariance.diagonal() > (1e-12 * means) ** 2
        used = np.flatnonzero(has_variance & (vocabulary.get_numeric_mask() | ~is_numeric_column))
        if len(used) == 0:
            raise TidemillError(
                "No column varies, so there are no components. See data.features and data.ignore."
            )
        is_level, covariance = is_level[used], covariance[np.ix_(used, used)]
        group_ids = np.where(is_level, -1 - vocabulary.column_indices[used], used)
        return ComponentAnalysis(
            "MCA" if is_level.all() else "mixed PCA and MCA" if is_level.any() else "PCA",
            pa.array(vocabulary.get_feature_names(make_features(used))),
            pa.array(vocabulary.get_column_names(used)),
            ScaledCovariance.from_moments(
                means[used], covariance, is_level, group_ids, standardise=standardise
            ),
        )

    def fit(
        self, settings: ComponentSettings, on_fit: Callable[[int, int], None]
    ) -> tuple[pa.RecordBatch, dict[str, Any]]:
        """Return loadings.csv and the summary. `on_fit` receives the finished and total penalty counts."""
        penalties, fits = sorted({*_PLOTTED_PENALTIES, settings.penalty}), {}
        for penalty in penalties:
            fits[penalty] = fit_components(self.covariance, settings.count, penalty)
            on_fit(len(fits), len(penalties))
        fit, notes = fits[settings.penalty], []
        if (count := len(fit.variances)) < settings.count:
            notes.append(f"components.count is {settings.count}, but the columns have rank {count}.")
        summary = {
            "method": self.method,
            "features": len(self.feature_names),
            "column_count": len(self.column_names.unique()),
            **self._get_metrics(settings.penalty, fit),
            "notes": notes,
            "components": [self._describe_component(fit, index) for index in range(count)],
            "penalties": [self._get_metrics(penalty, fits[penalty]) for penalty in penalties],
        }
        components, features = np.nonzero(fit.loadings)
        columns = {
            "component": components + 1,
            "feature": self.feature_names.take(features),
            "column": self.column_names.take(features),
            "loading": fit.loadings[components, features],
            "coordinate": fit.coordinates[components, features],
        }
        return pa.record_batch(columns), summary

    def _get_metrics(self, penalty: float, fit: Components) -> dict[str, float]:
        return {
            "penalty": penalty,
            "columns": len(self.column_names.filter(fit.loadings.any(axis=0)).unique()),
            "nonzeros": int(np.count_nonzero(fit.loadings)),
            "variance_explained": float(fit.variances.sum() / self.covariance.matrix.trace()),
        }

    def _describe_component(self, fit: Components, index: int) -> dict[str, Any]:
        loadings, variance = fit.loadings[index], float(fit.variances[index])
        ranked = np.argsort(-np.abs(loadings), kind="stable")[: np.count_nonzero(loadings)]
        return {
            "variance": variance,
            "variance_explained": variance / float(self.covariance.matrix.trace()),
            "columns": self.column_names.take(ranked).unique().to_pylist(),
            "nonzeros": len(ranked),
            "loadings": [
                {"feature": self.feature_names[feature].as_py(), "loading": float(loadings[feature])}
                for feature in ranked[:_MAX_LISTED_LOADINGS]
            ],
        }
