"""Fits to subsets of the rows: k-fold cross-validation, and divide-and-average with standard errors."""

from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import scipy.special

from tidemill_models.paths.features import (
    InputMatrix,
    PathModels,
    evaluate_features,
    find_unique,
    reindex_columns,
)
from tidemill_models.paths.losses import Response
from tidemill_models.paths.path import LOOSE_TOLERANCE, Path, PathOptions, PathSolver, Problem, fit_path
from tidemill_models.paths.terms import choose_knots
from tidemill_models.types import F64, I64

Mapper: TypeAlias = Callable[[Callable[[Any], Any], Iterable[Any]], Iterable[Any]]
"""Like the built-in `map`. The function and the items are picklable, so they may run in other processes."""


def map_in_threads(function: Callable[[Any], Any], items: Iterable[Any]) -> Iterable[Any]:
    """A `Mapper` with two threads. The kernels release the GIL, but each thread holds a solver in memory."""
    with ThreadPoolExecutor(2) as pool:
        yield from pool.map(function, items)


class Validation(NamedTuple):
    """The mean held-out deviance and its standard error, each of shape (penalties,)."""

    deviances: F64
    standard_errors: F64
    null_deviance: float
    """The deviance of predicting each fold by the mean of the other folds."""

    @staticmethod
    def from_folds(deviances: F64, fold_weights: F64) -> "Validation":
        """Average `deviances`, shape (folds, 1 + penalties), whose column 0 is the null deviance."""
        means = np.average(deviances, axis=0, weights=fold_weights)
        variances = np.average((deviances - means) ** 2, axis=0, weights=fold_weights)
        return Validation(means[1:], np.sqrt(variances[1:] / (len(fold_weights) - 1)), float(means[0]))

    @property
    def minimum_index(self) -> int:
        return int(np.argmin(self.deviances))

    @property
    def one_standard_error_index(self) -> int:
        """The index of the largest penalty whose deviance is within one standard error of the minimum."""
        return int(np.argmax(self.deviances <= (self.deviances + self.standard_errors)[self.minimum_index]))


def cross_validate(
    problem: Problem, response: Response, folds: I64, penalties: F64, mapper: Mapper = map_in_threads
) -> Validation | None:
    """`folds` has each row's fold. Held-out rows affect no scaling or screening. None with only one fold."""
    weights = np.bincount(folds, response.weights).astype(np.float64)
    nonempty_folds = np.flatnonzero(weights)
    if len(nonempty_folds) < 2:
        return None
    deviances = mapper(partial(_validate_fold, problem, response, folds, penalties), nonempty_folds)
    return Validation.from_folds(np.array(list(deviances)), weights[nonempty_folds])


def _validate_fold(problem: Problem, response: Response, folds: I64, penalties: F64, fold: int) -> F64:
    # Held-out rows stay in the design with weight 0: nothing is copied, and the solver updates their margins.
    path_solver = PathSolver(problem, response.normalise_weights(folds != fold))
    rows = np.flatnonzero(folds == fold)
    held_out = response.take_rows(rows).normalise_weights()
    null_deviance = held_out.compute_deviance(path_solver.solver.intercept)
    fits = path_solver.iterate_fits(penalties, problem.options.tolerance or LOOSE_TOLERANCE)
    return np.array([null_deviance, *(held_out.compute_deviance(solver.margins[rows]) for solver in fits)])


class CoefficientIntervals(NamedTuple):
    """The 95% intervals of one model. Each array has shape (1 + features,), intercept first.

    An interval is for the mean of the estimate. It ignores bias, such as shrinkage.
    """

    estimates: F64
    standard_errors: F64
    lower: F64
    upper: F64
    selection_frequencies: F64 | None
    """The fraction of the parts that selected each feature. None for a bootstrap."""


class AveragedPath(NamedTuple):
    path: Path
    validation: Validation
    part_models: list[PathModels]

    def compute_intervals(self, index: int) -> CoefficientIntervals:
        """Return the intervals of the model at penalty `index`."""
        rows = [(part.intercepts[index], part.coefficients[[index]].toarray()) for part in self.part_models]
        estimates, count = np.array([np.append(*row) for row in rows]), len(rows)
        means, errors = estimates.mean(axis=0), estimates.std(axis=0, ddof=1) / np.sqrt(count)
        half_widths = scipy.special.stdtrit(count - 1, 0.975) * errors
        frequencies = np.mean(estimates != 0, axis=0)
        return CoefficientIntervals(means, errors, means - half_widths, means + half_widths, frequencies)


def divide_and_average(
    inputs: InputMatrix, response: Response, parts: I64, options: PathOptions, mapper: Mapper = map
) -> AveragedPath:
    """Average separate fits. `parts` has each row's part; there are at least two, of about equal weight."""
    knots = choose_knots(inputs) if options.terms == "additive" else {}
    full = response.normalise_weights()
    penalties = PathSolver(
        Problem.from_inputs(inputs, response.weights, options, knots), full
    ).choose_penalties()
    part_ids = np.unique(parts[response.weights > 0])
    part_rows = [np.flatnonzero(parts == part) for part in part_ids]
    subsets = [(inputs.take_rows(rows), response.take_rows(rows)) for rows in part_rows]
    fit_part = partial(_fit_part, replace(options, lambdas=penalties.tolist()), knots)
    paths: list[Path] = list(mapper(fit_part, subsets))

    models, count = _align_features([path.models for path in paths]), len(paths)
    features, intercepts = models[0].features, np.mean([model.intercepts for model in models], axis=0)
    mean = PathModels(features, intercepts, sum(model.coefficients for model in models) / count)
    notes = list(dict.fromkeys(note for path in paths for note in path.notes))
    null_deviance = full.compute_deviance(full.compute_null_margin())
    path = Path(penalties, mean, np.array(_compute_deviances(mean, inputs, full)), null_deviance, notes)

    deviances = []  # Each part is scored by the mean of the other parts' models.
    for part, model, (part_inputs, part_response) in zip(part_ids, models, subsets, strict=True):
        intercepts = (count * mean.intercepts - model.intercepts) / (count - 1)
        coefficients = (count * mean.coefficients - model.coefficients) / (count - 1)
        held_out = part_response.normalise_weights()
        losses = _compute_deviances(PathModels(features, intercepts, coefficients), part_inputs, held_out)
        null_margin = response.normalise_weights(parts != part).compute_null_margin()
        deviances.append([held_out.compute_deviance(null_margin), *losses])
    weights = np.array([part_response.weights.sum() for _, part_response in subsets])
    return AveragedPath(path, Validation.from_folds(np.array(deviances), weights), models)


def _fit_part(options: PathOptions, knots: dict[int, F64], subset: tuple[InputMatrix, Response]) -> Path:
    inputs, response = subset
    return fit_path(Problem.from_inputs(inputs, response.weights, options, knots), response)


def _align_features(models: Sequence[PathModels]) -> list[PathModels]:
    features, inverse = find_unique(np.concatenate([model.features for model in models]))
    by_model = np.split(inverse, np.cumsum([len(model.features) for model in models[:-1]]))
    return [
        PathModels(features, model.intercepts, reindex_columns(model.coefficients, indices, len(features)))
        for model, indices in zip(models, by_model, strict=True)
    ]


def _compute_deviances(models: PathModels, inputs: InputMatrix, response: Response) -> list[float]:
    values = evaluate_features(inputs.matrix, models.features)
    fits = zip(models.intercepts, models.coefficients, strict=True)
    return [response.compute_deviance(intercept + values @ row.toarray()) for intercept, row in fits]
