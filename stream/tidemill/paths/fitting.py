"""Fits a path to a dataset, validates it and selects one model."""

import dataclasses
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import pyarrow as pa
from scipy import sparse

from tidemill.errors import UsageError
from tidemill.paths.dataset import Dataset
from tidemill.paths.fitted import FittedModel
from tidemill.paths.selection import choose_model, compute_criteria, count_rows
from tidemill.paths.vocabulary import Vocabulary
from tidemill.settings import Settings
from tidemill_models.paths.criteria import Criteria
from tidemill_models.paths.features import MAIN_EFFECT, InputMatrix, InputScales, PathModels
from tidemill_models.paths.intervals import BootstrapOptions, combine_parts, run_little_bootstraps
from tidemill_models.paths.losses import Loss, Response
from tidemill_models.paths.moments import MAX_FEATURES
from tidemill_models.paths.path import Path, PathOptions, Problem, fit_path
from tidemill_models.paths.resampling import (
    CoefficientIntervals,
    Mapper,
    Validation,
    cross_validate,
    divide_and_average,
    map_in_threads,
)
from tidemill_models.paths.subsets import fit_subsets
from tidemill_models.types import F64, Task

Progress: TypeAlias = Callable[[str, int, int], None]
"""Receives a unit of work, such as `folds`, the number that are finished and their total."""


class Fit(NamedTuple):
    """A path and the index of its selected model. `intervals` needs `path.parts` or `path.bootstrap`."""

    dataset: Dataset
    scales: InputScales
    path: Path
    validation: Validation | None
    selected_index: int
    intervals: CoefficientIntervals | None
    criteria: Criteria | None
    index_name: str
    """What `path.penalties` holds: `lambda`, or `size` for best subsets."""
    calibration: tuple[float, float]

    def get_index_value(self, index: int) -> float:
        """Return the penalty of model `index`, or its size as an integer."""
        value = float(self.path.penalties[index])
        return int(value) if self.index_name == "size" else value

    @property
    def vocabulary(self) -> Vocabulary:
        return self.dataset.vocabulary

    @property
    def loss(self) -> Loss:
        return self.dataset.response.loss

    @property
    def model(self) -> FittedModel:
        """A new copy of the selected model, with a vocabulary of only the features that it uses."""
        features, coefficients = self.path.models.get_model(self.selected_index)
        first, second, is_product = features["first"], features["second"], features["second"] >= 0
        used = np.union1d(first, second[is_product])
        first[:], second[is_product] = np.searchsorted(used, first), np.searchsorted(used, second[is_product])
        scales = InputScales(self.scales.centres[used], self.scales.scales[used])
        intercept = float(self.path.models.intercepts[self.selected_index])
        task: Task = "number" if self.loss == "squared" else "binary"
        vocabulary = self.vocabulary.select_features(used)
        ranges = self.dataset.ranges[self.vocabulary.column_indices[used]]
        return FittedModel(
            task, vocabulary, scales, ranges, features, coefficients, intercept, calibration=self.calibration
        )


def fit_table(
    table: pa.RecordBatch,
    labels: F64,
    weights: F64,
    settings: Settings,
    mapper: Mapper = map_in_threads,
    *,
    sampled: bool = False,
) -> Fit:
    """Encode canonical `table`, every column of which is an input, and call `fit_dataset`."""
    return fit_dataset(
        Dataset.from_table(table, labels, weights, settings, sampled=sampled), settings, mapper
    )


def fit_dataset(
    dataset: Dataset, settings: Settings, mapper: Mapper = map_in_threads, on_progress: Progress | None = None
) -> Fit:
    """Fit `dataset` under `settings.path`. `mapper` runs the fits of the folds, parts or bootstraps."""
    dataset.validate(settings)
    report_progress = on_progress or (lambda *_: None)
    names = {field.name for field in dataclasses.fields(PathOptions)}
    options, response = PathOptions(**settings.path.model_dump(include=names)), dataset.response
    inputs, input_features = dataset.build_inputs(settings)
    fold_mapper = _track_mapper(mapper, report_progress, "parts" if settings.path.parts else "folds")
    if settings.path.terms == "subsets":
        if (feature_count := len(input_features)) > MAX_FEATURES:
            raise UsageError(
                f"path.terms=subsets takes at most {MAX_FEATURES} features, and there are {feature_count:,}. "
                + dataset.vocabulary.describe_widest_columns()
            )
        max_size = min(options.count, options.max_nonzeros)
        path, validation = fit_subsets(inputs, response, dataset.folds, max_size, fold_mapper)
    elif settings.path.parts:
        averaged = divide_and_average(inputs, response, dataset.folds, options, fold_mapper)
        path, validation = averaged.path, averaged.validation
    else:
        problem = Problem.from_inputs(inputs, response.weights, options)
        path = fit_path(problem, response, partial(report_progress, "penalties"))
        validation = cross_validate(problem, response, dataset.folds, path.penalties, fold_mapper)

    # The solver treated the products from `features.crosses` as main effects.
    features = path.models.features
    features = np.where(features["second"] == MAIN_EFFECT, input_features[features["first"]], features)
    path = path._replace(models=path.models._replace(features=features))
    scales = InputScales.from_matrix(dataset.matrix, response.weights, dataset.vocabulary.get_numeric_mask())
    row_count = count_rows(dataset, path)
    criteria = compute_criteria(dataset, path, row_count)
    index = choose_model(settings.path, path, validation, criteria, row_count)

    intervals = averaged.compute_intervals(index) if settings.path.parts else None
    if intervals and settings.path.combine == "consensus":
        if np.count_nonzero(intervals.estimates[1:]) > MAX_FEATURES:
            path.notes.append(f"The parts have equal weights: a consensus takes {MAX_FEATURES} features.")
        else:
            intervals = combine_parts(inputs, response, dataset.folds, averaged, index, row_count, mapper)
            path = _replace_model(dataset, path, index, intervals.estimates)
            criteria = compute_criteria(dataset, path, row_count)
    if settings.path.bootstrap:
        bootstrap = BootstrapOptions(settings.path.bootstrap, settings.path.resamples, settings.engine.seed)
        subset_mapper = _track_mapper(mapper, report_progress, "little bootstraps")
        intervals = run_little_bootstraps(inputs, response, path, index, options, bootstrap, subset_mapper)
    calibration = _calibrate_margins(dataset, path, index) if response.loss == "hinge" else (0.0, 1.0)
    index_name = "size" if settings.path.terms == "subsets" else "lambda"
    return Fit(dataset, scales, path, validation, index, intervals, criteria, index_name, calibration)


def _track_mapper(mapper: Mapper, on_progress: Progress, unit: str) -> Mapper:
    def map_items(function: Callable[[Any], Any], items: Iterable[Any]) -> Iterator[Any]:
        items = list(items)
        for count, result in enumerate(mapper(function, items), 1):
            on_progress(unit, count, len(items))
            yield result

    return map_items


def _replace_model(dataset: Dataset, path: Path, index: int, estimates: F64) -> Path:
    """Return `path` with `estimates`, intercept first, as model `index`."""
    features, intercepts, coefficients = path.models
    rows = [coefficients[:index], sparse.csr_array(estimates[None, 1:]), coefficients[index + 1 :]]
    models = PathModels(features, intercepts.copy(), sparse.vstack(rows, format="csr"))
    models.intercepts[index], deviances = estimates[0], path.deviances.copy()
    margins = models.compute_margins(dataset.matrix, index)
    deviances[index] = dataset.response.normalise_weights().compute_deviance(margins)
    return path._replace(models=models, deviances=deviances)


def _calibrate_margins(dataset: Dataset, path: Path, index: int) -> tuple[float, float]:
    """Return Platt's intercept and slope. His smoothed labels keep them finite on separable rows."""
    labels, weights = dataset.response.labels, dataset.response.weights
    class_counts = np.bincount(
        labels.astype(np.int64), weights / weights.min(where=weights > 0, initial=np.inf)
    )
    targets = np.where(labels, 1 - 1 / (class_counts[1] + 2), 1 / (class_counts[0] + 2))
    inputs = InputMatrix.from_matrix(path.models.compute_margins(dataset.matrix, index)[:, None])
    problem = Problem.from_inputs(inputs, weights, PathOptions(lambdas=[0], min_penalty_ratio=0))
    models = fit_path(problem, Response("logistic", targets, weights)).models
    return float(models.intercepts[0]), float(models.coefficients.sum())
