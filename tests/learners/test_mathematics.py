"""Convergence of the learners, compared with batch solvers and known parameters."""

import numpy as np
import pytest
import statsmodels.api as sm
from scipy.special import expit, softmax
from sklearn.datasets import load_digits
from sklearn.linear_model import ElasticNet, LogisticRegression
from sklearn.svm import LinearSVC

from tests.engine.support import compute_log_loss, sample_bernoulli, train_engine

LINEAR = "features.numeric=linear"
SLOPES = np.array([1.0, -0.5, 0.25, 0.0, 0.0, 0.0])


def to_columns(inputs):
    return {f"x{index}": column.copy() for index, column in enumerate(inputs.T)}


def get_slopes(harness, count=6):
    weights = harness.get_weights()
    return np.array([weights.get(f"x{index}", 0.0) for index in range(count)])


@pytest.fixture
def random():
    return np.random.default_rng(0)


@pytest.fixture
def inputs(random):
    return random.normal(size=(60_000, len(SLOPES)))


@pytest.mark.parametrize("kind", ["logistic", "linear", "poisson"])
def test_coefficients_approach_the_batch_fit(kind, random, inputs):
    margins = inputs @ SLOPES - 1
    labels, family = {
        "logistic": (sample_bernoulli(random, margins), sm.families.Binomial()),
        "linear": (margins + random.normal(size=len(margins)), sm.families.Gaussian()),
        "poisson": (random.poisson(np.exp(margins)), sm.families.Poisson()),
    }[kind]
    raw = inputs * [1, 1000, 0.001, 1, 1, 1] + [0, 1e6, 0, 5, 0, 0]
    harness = train_engine(to_columns(raw) | {"label": labels}, f"model.kind={kind}", LINEAR)
    expected = sm.GLM(labels, sm.add_constant(inputs), family).fit().params[1:]
    np.testing.assert_allclose(get_slopes(harness) * raw.std(axis=0), expected, atol=0.04)


@pytest.mark.parametrize(("l1", "l2"), [(0.02, 0.0), (0.0, 0.1), (0.05, 0.05)])
def test_penalties_are_on_glmnets_scale(l1, l2, random, inputs):
    penalties, ratio = [f"model.l1={l1}", f"model.l2={l2}", LINEAR], l1 / (l1 + l2)
    labels = sample_bernoulli(random, inputs @ SLOPES)
    expected = LogisticRegression(C=1 / ((l1 + l2) * len(labels)), l1_ratio=ratio, solver="saga").fit(
        inputs, labels
    )
    actual = get_slopes(train_engine(to_columns(inputs) | {"label": labels}, *penalties))
    np.testing.assert_allclose(actual, expected.coef_[0], atol=0.035)
    np.testing.assert_array_equal(actual == 0, expected.coef_[0] == 0)

    numbers = inputs @ SLOPES + random.normal(size=len(inputs))
    actual = get_slopes(
        train_engine(to_columns(inputs) | {"label": numbers}, "model.kind=linear", *penalties)
    )
    np.testing.assert_allclose(
        actual, ElasticNet(l1 + l2, l1_ratio=ratio).fit(inputs, numbers).coef_, atol=0.03
    )


def test_a_large_penalty_zeroes_all_weights_but_the_intercept(random, inputs):
    labels = sample_bernoulli(random, 2 * inputs[:, 0] - 2)
    harness = train_engine(to_columns(inputs) | {"label": labels}, "model.l1=100")
    assert harness.get_weights() == {}
    assert harness.predictions[-5000:] == pytest.approx(labels.mean(), abs=0.03)
    assert len(set(harness.predict(to_columns(inputs[:100])))) == 1


def test_the_lasso_selects_five_informative_features_of_a_thousand(random):
    inputs = random.normal(size=(10_000, 1000))
    labels = sample_bernoulli(random, inputs[:, :5] @ [1, -1, 0.7, -0.7, 0.5])
    harness = train_engine(to_columns(inputs) | {"label": labels}, "model.l1=auto", "drift.enabled=false")
    selected_columns = {
        feature["column"] for feature in harness.engine.get_predictor().get_top_features(1000)
    }
    assert selected_columns >= {"x0", "x1", "x2", "x3", "x4"}
    assert len(selected_columns) <= 15


def test_the_hinge_loss_finds_the_support_vector_machines_direction(random, inputs):
    labels = sample_bernoulli(random, 3 * inputs @ SLOPES)
    harness = train_engine(to_columns(inputs) | {"label": labels}, "model.kind=svm", LINEAR)
    actual, expected = get_slopes(harness), LinearSVC().fit(inputs, labels).coef_[0]
    assert actual @ expected / np.linalg.norm(actual) / np.linalg.norm(expected) > 0.995
    assert compute_log_loss(labels, harness.predictions) < 1.05 * compute_log_loss(
        labels, expit(3 * inputs @ SLOPES)
    )


def test_softmax_accepts_string_labels_and_a_class_that_appears_late(random):
    x = random.normal(size=20_000)
    probabilities = softmax(
        np.column_stack([2 * x, -2 * x, np.where(np.arange(len(x)) < 5000, -50, 1)]), axis=1
    )
    labels = np.array(["up", "down", "level"])[
        (probabilities.cumsum(axis=1) < random.random((len(x), 1))).sum(axis=1)
    ]
    harness = train_engine({"x": x, "label": labels}, "model.kind=softmax")
    assert harness.predict({"x": [2.0, -2.0, 0.0]}).tolist() == ["up", "down", "level"]
    assert np.abs(harness.get_column("probability") - probabilities.max(axis=1))[-2000:].mean() < 0.04


def test_softmax_accuracy_on_digits_is_within_3_points_of_a_batch_fit(random):
    pixels, digits = load_digits(return_X_y=True)
    train, test = np.split(random.permutation(len(digits)), [1300])
    harness = train_engine(to_columns(pixels[train]) | {"label": digits[train]}, "model.kind=softmax")
    expected = LogisticRegression(max_iter=1000).fit(pixels[train] / 16, digits[train])
    actual = np.mean(harness.predict(to_columns(pixels[test])).astype(int) == digits[test])
    assert actual > expected.score(pixels[test] / 16, digits[test]) - 0.03


def test_a_factorization_machine_fits_latent_factors_that_a_linear_model_cannot(random):
    users, items = random.integers(0, 60, (2, 40_000))
    user_factors, item_factors = random.normal(size=(2, 60, 2))
    ratings = 3 + (user_factors[users] * item_factors[items]).sum(axis=1) + random.normal(0, 0.3, len(users))
    events = {"user": users, "item": items, "label": ratings}
    errors = [
        np.std(
            train_engine(events, 'data.categorical=["user","item"]', *model).predictions[-5000:]
            - ratings[-5000:]
        )
        for model in (["model.kind=fm", "model.target=number"], ["model.kind=linear"])
    ]
    assert errors[0] < 0.45
    assert errors[1] > 1


@pytest.mark.parametrize("method", ["bootstrap", "divide"])
def test_intervals_cover_the_true_probability_at_the_nominal_rate(method):
    covered = []
    for seed in range(25):
        random = np.random.default_rng(seed)
        inputs = random.normal(size=(8000, len(SLOPES)))
        margins = inputs @ SLOPES - 0.5
        events = to_columns(inputs) | {"label": sample_bernoulli(random, margins)}
        harness = train_engine(
            events, f"model.error_bars={method}", f"engine.seed={seed}", "features.bits=12"
        )
        covered.append(
            (
                (harness.get_column("lower") <= expit(margins))
                & (expit(margins) <= harness.get_column("upper"))
            )[4000:]
        )
    assert 0.92 <= np.mean(covered) <= 0.98
