"""Interaction and additive terms."""

import itertools

import numpy as np
import pytest

from tests.paths.problems import (
    compute_margins,
    encode_one_hot,
    fit_inputs,
    generate_response,
)
from tidemill_models.paths.features import CURVE, MAIN_EFFECT, InputMatrix
from tidemill_models.paths.path import PathOptions, Problem
from tidemill_models.paths.resampling import cross_validate


def get_active_pairs(path, inputs, index):
    features = path.models.get_model(index)[0]
    products = features[features["second"] >= 0]
    return set(
        zip(
            inputs.field_ids[products["first"]].tolist(),
            inputs.field_ids[products["second"]].tolist(),
            strict=True,
        )
    )


def generate_interaction_problem(loss):
    """Fields 0 and 1 are categorical and 2 to 4 numeric, with one interaction of each type."""
    rng = np.random.default_rng(0)
    codes, numbers = rng.integers(0, 3, (600, 2)), rng.normal(size=(600, 3))
    signal = (
        1.5 * (codes[:, 0] == codes[:, 1]) + (codes[:, 0] - 1) * numbers[:, 0] + numbers[:, 1] * numbers[:, 2]
    )
    matrix = np.column_stack(
        [encode_one_hot(codes, 3).matrix.toarray(), numbers * [1, 10, 0.1] + [0, 50, -2]]
    )
    return InputMatrix.from_matrix(matrix, [0, 0, 0, 1, 1, 1, 2, 3, 4]), generate_response(
        rng, signal, loss, weighted=True
    )


def expand_all_pairs(inputs, weights):
    """Materialise the main effects and all pairs as explicit groups."""
    matrix, blocks = inputs.matrix.toarray(), []
    for field in range(5):
        block = matrix[:, inputs.field_ids == field]
        if field >= 2:
            block = block - np.average(block, weights=weights, axis=0)
            block /= np.sqrt(np.average(block**2, weights=weights, axis=0))
        blocks.append(block)
    for left, right in itertools.combinations(range(5), 2):
        cells = (blocks[left][:, :, None] * blocks[right][:, None, :]).reshape(len(matrix), -1)
        blocks.append(np.hstack([cells, *[blocks[left]] * (right >= 2), *[blocks[right]] * (left >= 2)]))
    return InputMatrix.from_matrix(
        np.hstack(blocks), np.repeat(np.arange(len(blocks)), [block.shape[1] for block in blocks])
    )


@pytest.mark.parametrize("loss", ["squared", "logistic"])
def test_screening_pairs_gives_the_group_lasso_over_all_of_them(loss):
    inputs, response = generate_interaction_problem(loss)
    expanded = expand_all_pairs(inputs, response.weights)
    screened = fit_inputs(inputs, response, terms="interactions", count=10, smallest_ratio=0.02)
    exhaustive = fit_inputs(expanded, response, terms="groups", count=10, smallest_ratio=0.02)
    np.testing.assert_allclose(screened.penalties, exhaustive.penalties)
    for index in range(10):
        expected = compute_margins(exhaustive, expanded.matrix, index)
        np.testing.assert_allclose(compute_margins(screened, inputs.matrix, index), expected, atol=1e-4)
    assert get_active_pairs(screened, inputs, 4) >= {(0, 1), (0, 2), (3, 4)}


def test_an_active_pair_includes_both_main_effects():
    inputs, response = generate_interaction_problem("squared")
    path = fit_inputs(inputs, response, terms="interactions", count=10, smallest_ratio=0.02)
    for index in range(1, 10):
        features = path.models.get_model(index)[0]
        main_effects = set(inputs.field_ids[features["first"][features["second"] == MAIN_EFFECT]])
        assert set(itertools.chain(*get_active_pairs(path, inputs, index))) <= main_effects


def test_three_planted_interactions_among_many_factors_are_found_first():
    rng = np.random.default_rng(1)
    codes, planted = rng.integers(0, 3, (800, 150)), {(0, 1), (7, 90), (33, 149)}
    signal = sum(1.2 * (codes[:, left] == codes[:, right]) for left, right in planted) + codes[:, 5] * 0.5
    inputs = encode_one_hot(codes, 3)
    path = fit_inputs(
        inputs, generate_response(rng, signal, "squared"), terms="interactions", count=40, max_interactions=3
    )
    assert get_active_pairs(path, inputs, len(path.penalties) - 1) == planted


def test_cross_validation_shows_no_gain_from_pairs_selected_on_noise():
    rng = np.random.default_rng(2)
    inputs, response = (
        encode_one_hot(rng.integers(0, 3, (200, 40)), 3),
        generate_response(rng, np.zeros(200), "squared"),
    )
    problem = Problem.from_inputs(inputs, response.weights, PathOptions(terms="interactions"))
    path = fit_inputs(inputs, response, terms="interactions", count=40)
    validation = cross_validate(problem, response, np.arange(200) % 5, path.penalties)
    assert path.deviances[-1] < 0.85 * path.null_deviance
    assert validation.deviances[-1] > 0.98 * validation.null_deviance


def test_above_max_screening_cost_the_strongest_field_keeps_its_pairs():
    rng = np.random.default_rng(3)
    codes = rng.integers(0, 3, (500, 20))
    inputs, signal = encode_one_hot(codes, 3), 2.0 * codes[:, 11] + 2 * (codes[:, 11] == codes[:, 4])
    path = fit_inputs(
        inputs,
        generate_response(rng, signal, "squared"),
        terms="interactions",
        count=30,
        max_interactions=1,
        max_screening_cost=500 * 19,
    )
    assert get_active_pairs(path, inputs, len(path.penalties) - 1) == {(4, 11)}
    assert "171 pairs were not tried" in path.notes[-1]


@pytest.mark.parametrize(("loss", "row_count"), [("squared", 400), ("logistic", 3000)])
def test_additive_selection_distinguishes_zero_linear_and_curved_effects(loss, row_count):
    rng = np.random.default_rng(4)
    matrix = rng.uniform(-1, 1, (row_count, 20))
    curves = 1.5 * np.sin(3 * matrix[:, 4]) + 3 * matrix[:, 5] ** 2 + 3 * np.abs(matrix[:, 6]) - 2.5
    response, inputs = (
        generate_response(rng, matrix[:, :4] @ [1, -1, 2, -1.5] + curves, loss),
        InputMatrix.from_matrix(matrix),
    )
    path = fit_inputs(inputs, response, terms="additive", count=30, smallest_ratio=0.01)
    problem = Problem.from_inputs(inputs, response.weights, PathOptions(terms="additive"))
    best_index = cross_validate(problem, response, np.arange(row_count) % 5, path.penalties).minimum_index
    features, effect_kinds = path.models.get_model(best_index)[0], np.zeros(20)
    effect_kinds[features["first"][features["second"] == MAIN_EFFECT]] = 1
    effect_kinds[features["first"][features["second"] == CURVE]] = 2
    assert np.mean(effect_kinds == [1] * 4 + [2] * 3 + [0] * 13) >= 0.9
    margins = compute_margins(path, inputs.matrix, best_index)
    assert response.normalise_weights().compute_deviance(margins) == pytest.approx(path.deviances[best_index])
