"""Builds River and scikit-learn estimators from settings, and wraps both in one dense-array interface."""

import importlib
import inspect
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import numpy as np

from tidemill.adapters.pickles import UntrustedPickleError
from tidemill.errors import UsageError, suggest_name
from tidemill.settings.learning import ModelSettings, StoredClassName, Target
from tidemill_models.learners.calibration import to_log_odds
from tidemill_models.types import F64, I64

_TILE_ROWS = 64
_TARGET_DESCRIPTIONS = {"binary": "a classifier", "number": "a regressor", "none": "unsupervised"}
_SEED_PARAMETERS = ("seed", "random_state")
_PACKAGE_EXTRAS = ("river", "sklearn")


class Estimator(ABC):
    """`inputs` has shape (rows, columns). In row `i`, the columns from `widths[i]` on are unused and zero."""

    _TRAIN_METHOD: str
    _WEIGHT_PARAMETER: str

    def __init__(self, model: ModelSettings, objects: list[Any]) -> None:
        self.objects = objects
        """The transforms, then the final estimator. Only these are pickled, never this wrapper."""
        *self._transforms, self._final = objects
        self._name, self._target = model.class_, model.resolved_target
        self._classes = list(range(model.max_classes if self._target == "classes" else 2))

    @property
    def output_width(self) -> int:
        if self._target == "classes":
            return len(self._classes)
        return int(self._final.n_components) if self._is_projection() else 1

    def validate(self, *, weighted: bool) -> None:
        """Raise `UsageError` if the estimator does not support `model.target` or, if `weighted`, weights."""
        if (target := self._detect_target()) is None:
            raise UsageError(f"{self._name} is not an estimator with {self._TRAIN_METHOD}. See model.kind.")
        if target != self._target and (target, self._target) != ("binary", "classes"):
            raise UsageError(f"{self._name} is {_TARGET_DESCRIPTIONS[target]}, so set model.target={target}.")
        if self._is_projection() and not isinstance(getattr(self._final, "n_components", None), int):
            raise UsageError(f"{self._name} needs an integer in model.params.n_components.")
        train_method = getattr(self._final, self._TRAIN_METHOD)
        if weighted and self._WEIGHT_PARAMETER not in inspect.signature(train_method).parameters:
            raise UsageError(f"{self._name} takes no row weights, so it cannot be used with data.weight.")

    @abstractmethod
    def predict(self, inputs: F64, widths: I64) -> F64:
        """Return shape (rows, output_width): log-odds, probabilities, values, clusters or components."""

    @abstractmethod
    def train(self, inputs: F64, widths: I64, labels: F64, weights: F64 | None) -> None: ...

    def compute_importances(self) -> dict[int, float]:
        """Map input columns to their fraction of the total importance. Empty if the estimator has none."""
        return {}

    @abstractmethod
    def _detect_target(self) -> Target | None: ...

    @abstractmethod
    def _is_projection(self) -> bool: ...


class RiverEstimator(Estimator):
    """Feature names are integers: River iterates over sets of names, and string hashes vary by process."""

    _TRAIN_METHOD, _WEIGHT_PARAMETER = "learn_one", "w"

    def validate(self, *, weighted: bool) -> None:
        super().validate(weighted=weighted)
        if self._target == "classes" and not self._final._multiclass:  # River has no public equivalent.
            raise UsageError(f"{self._name} supports only two classes, so remove model.target=classes.")

    def predict(self, inputs: F64, widths: I64) -> F64:
        rows = zip(inputs.tolist(), widths.tolist(), strict=True)
        outputs = np.array([self._predict_row(self._transform_row(*row, train=False)) for row in rows], float)
        return (to_log_odds(outputs) if self._target == "binary" else outputs).reshape(len(inputs), -1)

    def train(self, inputs: F64, widths: I64, labels: F64, weights: F64 | None) -> None:
        label_type = {"binary": bool, "classes": int, "number": float}.get(self._target)
        for row, label in enumerate(labels):
            self._final.learn_one(
                self._transform_row(inputs[row].tolist(), int(widths[row]), train=True),
                *([label_type(label)] if label_type else []),
                **({} if weights is None else {"w": float(weights[row])}),
            )

    def compute_importances(self) -> dict[int, float]:
        """For Hoeffding trees and their ensembles, return each column's fraction of the impurity decrease."""
        from river.tree.hoeffding_tree import HoeffdingTree

        decreases: defaultdict[int, float] = defaultdict(float)
        for tree in () if self._transforms else getattr(self._final, "models", [self._final]):
            # River's only public access to the nodes, `to_dataframe`, requires pandas.
            if isinstance(tree, HoeffdingTree) and (root := tree._root_for_inspection()):
                _sum_split_gains(root, self._classes, decreases)
        total = sum(decreases.values())
        return {column: decrease / total for column, decrease in decreases.items() if decrease > 0}

    def _transform_row(self, values: list[float], width: int, *, train: bool) -> dict[Any, Any]:
        features = dict(enumerate(values[:width]))
        for transform in self._transforms:
            if train:
                transform.learn_one(features)
            features = transform.transform_one(features)
        return features

    def _predict_row(self, features: dict[Any, Any]) -> Any:
        if self._target in ("binary", "classes"):
            try:
                probabilities = self._final.predict_proba_one(features)
            except NotImplementedError:
                probabilities = {self._final.predict_one(features): 1.0}
            if self._target == "classes":
                return [probabilities.get(index, 0.0) for index in self._classes]
            total = sum(probabilities.values())
            return probabilities.get(True, 0.0) / total if total else 0.5
        if hasattr(self._final, "score_one"):
            return self._final.score_one(features)
        if self._is_projection():
            components = list(self._final.transform_one(features).values())
            return components + [0.0] * (self.output_width - len(components))
        return self._final.predict_one(features)

    def _detect_target(self) -> Target | None:
        from river import base

        if isinstance(self._final, base.Classifier):
            return "binary"
        if isinstance(self._final, base.Regressor):
            return "number"
        return "none" if hasattr(self._final, "learn_one") else None

    def _is_projection(self) -> bool:
        return not hasattr(self._final, "predict_one") and not hasattr(self._final, "score_one")


def _sum_split_gains(node: Any, classes: list[int], decreases: defaultdict[int, float]) -> tuple[float, F64]:
    """Add the variance explained by each split under `node` to `decreases`; return its weight and label sums.

    With one sum per class, the explained variance is the decrease in Gini impurity.
    """
    if not hasattr(node, "children"):
        weight, stats = node.total_weight, node.stats
        if isinstance(stats, dict):
            return weight, np.array([stats.get(index, 0) for index in classes])
        return weight, np.array([weight * stats.mean.get()])
    children = [_sum_split_gains(child, classes, decreases) for child in node.children if child is not None]
    weight, total = sum(size for size, _ in children), np.sum([sums for _, sums in children], axis=0)
    decreases[node.feature] += sum(
        size * np.sum((sums / size - total / weight) ** 2) for size, sums in children if size
    )
    return weight, total


class SklearnEstimator(Estimator):
    _TRAIN_METHOD, _WEIGHT_PARAMETER = "partial_fit", "sample_weight"

    def predict(self, inputs: F64, widths: I64) -> F64:
        # Matrix products round differently for each shape, so every call uses the same tile shape.
        padded = np.pad(inputs, ((0, -len(inputs) % _TILE_ROWS), (0, 0)))
        outputs = [self._predict_tile(tile) for tile in np.split(padded, len(padded) // _TILE_ROWS)]
        return np.concatenate(outputs, dtype=float).reshape(len(padded), -1)[: len(inputs)]

    def train(self, inputs: F64, widths: I64, labels: F64, weights: F64 | None) -> None:
        from sklearn.exceptions import NotFittedError
        from sklearn.utils.validation import check_is_fitted

        for transform in self._transforms:
            if hasattr(transform, "partial_fit"):
                transform.partial_fit(inputs)
            else:
                try:
                    check_is_fitted(transform)
                except NotFittedError:
                    transform.fit(inputs)
            inputs = transform.transform(inputs)
        options: dict[str, Any] = {} if weights is None else {"sample_weight": weights}
        if self._target in ("binary", "classes"):
            self._final.partial_fit(inputs, labels.astype(int), classes=self._classes, **options)
        else:
            self._final.partial_fit(inputs, labels if self._target == "number" else None, **options)

    def _predict_tile(self, inputs: F64) -> Any:
        for transform in self._transforms:
            inputs = transform.transform(inputs)
        if self._target == "classes":
            if hasattr(self._final, "predict_proba"):
                return self._final.predict_proba(inputs)
            return self._final.predict(inputs)[:, None] == self._classes
        if self._target != "binary":
            return self._final.transform(inputs) if self._is_projection() else self._final.predict(inputs)
        if hasattr(self._final, "decision_function"):
            return self._final.decision_function(inputs)
        return to_log_odds(self._final.predict_proba(inputs)[:, 1])

    def _detect_target(self) -> Target | None:
        from sklearn.base import BaseEstimator, is_classifier, is_regressor

        if not isinstance(self._final, BaseEstimator) or not hasattr(self._final, "partial_fit"):
            return None
        return "binary" if is_classifier(self._final) else "number" if is_regressor(self._final) else "none"

    def _is_projection(self) -> bool:
        return not hasattr(self._final, "predict")


def wrap_estimator(model: ModelSettings, objects: list[Any]) -> Estimator:
    return (RiverEstimator if model.kind == "river" else SklearnEstimator)(model, objects)


def build_estimator(model: ModelSettings, seed: int, *, weighted: bool, is_trusted: bool) -> Estimator:
    """Construct and validate the untrained transforms and estimator that `model` names."""
    if model.class_ is None:
        raise UsageError(f"model.kind={model.kind} needs model.class, the dotted name of an estimator.")
    if not all("class" in transform for transform in model.transforms):
        raise UsageError("Each of model.transforms needs a class.")
    objects = [
        *_resolve_objects(model.transforms, seed, is_trusted),
        _create_instance(model.class_, model.params, seed, is_trusted),
    ]
    estimator = wrap_estimator(model, objects)
    estimator.validate(weighted=weighted)
    return estimator


def _create_instance(name: str, params: Mapping[str, Any], seed: int, is_trusted: bool) -> Any:
    """Call class `name` with `params`, and with `seed` if it takes one that `params` does not set."""
    cls = _import_class(name, is_trusted)
    accepted = inspect.signature(cls).parameters
    arguments = {key: seed % 2**32 for key in _SEED_PARAMETERS if key in accepted}
    arguments |= {key: _resolve_objects(value, seed + 1, is_trusted) for key, value in params.items()}
    try:
        return cls(**arguments)
    except Exception as error:
        hint = "".join(suggest_name(key, accepted) for key in params if key not in accepted)
        reason = str(error).rstrip(".")
        raise UsageError(f"Cannot construct {name} from params {list(params)}: {reason}.{hint}") from error


def _resolve_objects(value: Any, seed: int, is_trusted: bool) -> Any:
    """Return setting `value` with each table that has the key `class` replaced by an instance."""
    if isinstance(value, list):
        return [_resolve_objects(item, seed + index, is_trusted) for index, item in enumerate(value)]
    if not isinstance(value, dict) or "class" not in value:
        return value
    if set(value) - {"class", "params"} or not isinstance(value["class"], str):
        raise UsageError('Write an object in model.params as {class = "NAME", params = {...}}.')
    return _create_instance(value["class"], value.get("params", {}), seed, is_trusted)


def _import_class(name: str, is_trusted: bool) -> type:
    if isinstance(name, StoredClassName) and not is_trusted:
        raise UntrustedPickleError
    module_name, _, class_name = name.rpartition(".")
    if not module_name or module_name.startswith("."):
        raise UsageError(f"Class {name!r} needs its module, as in river.tree.HoeffdingTreeClassifier.")
    try:
        module = importlib.import_module(module_name)
    except ImportError as error:
        hint = f" To install it: pip install '.[{error.name}]'" * (error.name in _PACKAGE_EXTRAS)
        raise UsageError(f"Cannot import {name}: {error}.{hint}") from error
    if not isinstance(cls := getattr(module, class_name, None), type):
        raise UsageError(f"{module_name} has no class {class_name}.{suggest_name(class_name, dir(module))}")
    return cls
