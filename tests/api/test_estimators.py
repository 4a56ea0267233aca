"""Labels, weights, penalties and input validation."""

import doctest
import math

import numpy as np
import pandas as pd
import pytest
from sklearn import datasets, linear_model

from tests.api.support import BITS, generate_labelled_frame
from tidemill import Classifier, InvalidInput, Regressor, Settings, UsageError
from tidemill.api import classifier, regressor


def train_by_row(model, X, y):
    for x, label in zip(X.to_dict("records"), y, strict=True):
        model.learn_one(x, label)
    return model


def train_by_batch(model, X, y):
    return model.fit(X, y)


TRAINING_METHODS = pytest.mark.parametrize("train", [train_by_row, train_by_batch])


@TRAINING_METHODS
@pytest.mark.parametrize("estimator", [Classifier, Regressor])
def test_l1_changes_the_weights_and_an_extreme_l1_zeroes_them(estimator, train):
    random = np.random.default_rng(0)
    X = pd.DataFrame(random.normal(size=(4000, 6)), columns=["useful", *"abcde"])
    y = (2 * X.useful + random.logistic(size=len(X)) > 0).astype(int)
    unpenalized, moderate, extreme = (train(estimator(l1=l1, bits=BITS), X, y) for l1 in (0, 0.05, 1e6))

    def get_slopes(model):
        return {entry["feature"]: entry["weight"] for entry in model.heaviest(100) if entry["feature"] in X}

    assert set(get_slopes(unpenalized)) == set(X.columns)
    assert set(get_slopes(moderate)) == {"useful"}
    assert 0 < get_slopes(moderate)["useful"] != get_slopes(unpenalized)["useful"]
    assert extreme.heaviest() == []
    assert np.ptp(extreme.predict(X) if estimator is Regressor else extreme.predict_proba(X)[:, 1]) == 0


def test_a_linear_fit_is_near_the_batch_solution():
    random = np.random.default_rng(1)
    X = random.normal(size=(20_000, 3)) * [1, 100, 0.01]
    y = X @ [1.5, -0.01, 50] + random.logistic(size=len(X)) > 1
    standardized = X / X.std(axis=0)
    expected = linear_model.LogisticRegression(C=1e6).fit(standardized, y).predict_proba(standardized)
    actual = Classifier(numeric="linear", bits=BITS).fit(X, y).predict_proba(X)
    assert np.abs(actual - expected).mean() < 0.02


@TRAINING_METHODS
@pytest.mark.parametrize("names", [(-1, 1), (False, True), ("0", "1"), (0.0, 1.0), ("no", "YES")])
def test_boolean_labels_train_the_same_model_and_keep_their_type(names, train):
    X, y = generate_labelled_frame(200)
    expected = train(Classifier(bits=BITS), X, y).predict_proba(X)[:, 1]
    model = train(Classifier(bits=BITS), X, [names[label] for label in y])
    assert model.classes_.tolist() == sorted(names)
    np.testing.assert_array_equal(model.predict_proba(X)[:, sorted(names).index(names[1])], expected)
    assert model.predict(X).tolist() == [names[int(probability > 0.5)] for probability in expected]
    live = train(Classifier(bits=BITS), X, y).predict_proba_one(dict(X.iloc[0]))[1]
    assert model.predict_proba_one(dict(X.iloc[0])) == {names[0]: 1 - live, names[1]: live}


@TRAINING_METHODS
def test_positive_names_one_of_two_labels(train):
    X, y = generate_labelled_frame(200)
    model = train(Classifier(positive="fraud", bits=BITS), X, np.where(y, "fraud", "genuine"))
    expected = train(Classifier(bits=BITS), X, y).predict_proba(X)
    np.testing.assert_array_equal(model.predict_proba(X), expected[:, ::-1])
    with pytest.raises(InvalidInput, match="softmax"):
        model.learn_one({}, "unsure")


def test_a_third_class_during_warmup_switches_to_softmax():
    X, y = datasets.load_digits(return_X_y=True, as_frame=True)
    model = train_by_row(Classifier(bits=16), X[:1200], y[:1200])
    expected = Classifier("softmax", bits=16).partial_fit(X[:1200], y[:1200])
    np.testing.assert_array_equal(model.predict_proba(X), expected.predict_proba(X))
    assert model.score(X[1200:], y[1200:]) > 0.85
    assert {entry["class"] for entry in model.heaviest(200)} == set(range(10))


def test_a_third_class_after_warmup_raises_and_leaves_the_model_unchanged():
    X, y = generate_labelled_frame(1100)
    model = train_by_row(Classifier(bits=BITS), X, y)
    before = model.predict_proba(X)
    for label in (2, "maybe", None, math.nan):
        with pytest.raises(InvalidInput):
            model.learn_one({"x": 1}, label)
        with pytest.raises(InvalidInput):
            model.partial_fit(X[:2], [1, label])
    np.testing.assert_array_equal(model.predict_proba(X), before)


def test_classes_may_be_declared_or_added_later():
    X, _ = generate_labelled_frame(300)
    early = X[X.site != "north"]
    model = Classifier(bits=BITS).partial_fit(early, early.site, classes=["west", "north", "south"])
    assert model.classes_.tolist() == ["north", "south", "west"]
    assert not model.predict_proba(X)[:, 0].any()
    assert model.partial_fit(X, X.site).score(X, X.site) == 1
    model.learn_one({"site": "east"}, "east", w=0)
    assert model.predict_proba_one({})["east"] == 0
    np.testing.assert_allclose(model.predict_proba(X).sum(axis=1), 1)


def test_a_first_batch_of_negatives_has_both_columns():
    X, _ = generate_labelled_frame(20)
    model = Classifier(bits=BITS).partial_fit(X, np.zeros(20, int))
    assert model.classes_.tolist() == [0, 1]
    assert model.predict_proba(X)[:, 1].max() < 0.5


def test_fit_shuffles_rows_that_are_sorted_by_label():
    X, y = datasets.load_iris(return_X_y=True)
    assert Classifier(bits=BITS).fit(X, y).score(X, y) > 0.9
    unshuffled = Classifier(bits=BITS, shuffle=False).fit(X, y)
    np.testing.assert_array_equal(
        unshuffled.predict_proba(X), Classifier(bits=BITS).partial_fit(X, y).predict_proba(X)
    )


def test_sample_weights_shift_the_prediction():
    y = np.arange(4000) % 2
    X, weights = np.ones((len(y), 1)), 1 + 2 * y
    assert Classifier(bits=BITS).fit(X, y, weights).predict_proba(X[:1])[0, 1] == pytest.approx(
        0.75, abs=0.04
    )
    assert Regressor(bits=BITS).fit(X, y, weights).predict(X[:1])[0] == pytest.approx(0.75, abs=0.04)


@pytest.mark.parametrize("weight", [-1, math.nan, math.inf])
def test_invalid_weights_raise(weight):
    with pytest.raises(InvalidInput, match="weight"):
        Classifier(bits=BITS).learn_one({}, 1, weight)
    with pytest.raises(InvalidInput, match="weight"):
        Regressor(bits=BITS).partial_fit([{}], [1], [weight])


@pytest.mark.parametrize("label", [-1, None, math.nan, math.inf, "many", 1e300])
def test_invalid_poisson_labels_raise(label):
    model = Regressor("poisson", bits=BITS)
    model.learn_one({}, "3")
    with pytest.raises(InvalidInput, match="label"):
        model.learn_one({}, label)


def test_intervals_contain_the_predictions():
    X, y = generate_labelled_frame(500)
    model = Regressor(bits=BITS, settings={"model.error_bars": "divide"}).fit(X, y)
    lower, upper = model.predict_interval(X).T
    assert ((lower < model.predict(X)) & (model.predict(X) < upper)).all()
    with pytest.raises(UsageError, match="error_bars"):
        Regressor(bits=BITS).fit(X, y).predict_interval(X)


def test_arguments_and_settings_are_equivalent():
    X, y = generate_labelled_frame(200)
    models = [
        Classifier(l2=0.1, bits=BITS, ignore=["x"]),
        Classifier(settings={"model.l2": 0.1, "features": {"bits": BITS}, "data.ignore": "x"}),
        Classifier(l2=np.float64(0.1), bits=BITS, settings=Settings(model={"l2": 9}, data={"ignore": ["x"]})),
    ]
    first, *others = (model.fit(X, y).predict_proba(X) for model in models)
    assert len(np.unique(first)) < len(X)
    for other in others:
        np.testing.assert_array_equal(other, first)


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (Classifier(l1=-1), "model.l1"),
        (Classifier(settings={"model.l3": 1}), "Did you mean"),
        (Classifier(settings={"data.weight": "w"}), "only to a run"),
        (Classifier(settings="run.toml"), "takes a dict"),
        (Classifier("poisson"), "Regressor"),
        (Classifier("softmax", sampler="local"), "two classes"),
        (Regressor("svm"), "linear, poisson, fm"),
    ],
)
def test_errors_name_the_invalid_setting(model, message):
    with pytest.raises(UsageError, match=message):
        model.learn_one({"x": 1}, 1)


@pytest.mark.parametrize(
    ("X", "message"),
    [
        ({"x": 1}, "_one"),
        ("events.csv", "not a str"),
        ([{"x": 1}, 5], "must be a dict"),
        ([[1, 2], [3]], "different lengths"),
        ([{"x": "\ud800"}, {}], "Unicode"),
        ([{"x": "a" * 2**20}, {}], "max_record_bytes"),
        ([{}, {}, {}], "3 labels"),
    ],
)
def test_invalid_events_raise(X, message):
    with pytest.raises(InvalidInput, match=message):
        Classifier(bits=BITS).fit(X, [0, 1])


def test_only_the_undecodable_event_of_a_buffer_is_skipped():
    nested = {}
    for _ in range(40):
        nested = {"in": nested}
    X, y = generate_labelled_frame(60)
    model = train_by_row(Classifier(bits=BITS), X[:30], y[:30])
    model.learn_one(nested, 1)
    with pytest.warns(UserWarning, match="nested more than"):
        actual = train_by_row(model, X[30:], y[30:]).predict_proba(X)
    np.testing.assert_array_equal(actual, Classifier(bits=BITS).partial_fit(X, y).predict_proba(X))
    with pytest.raises(InvalidInput, match="nested more than"):
        model.predict_one(nested)


def test_an_empty_batch_gives_no_predictions():
    X, y = generate_labelled_frame(50)
    model = Classifier(bits=BITS).fit(X, y).partial_fit(X[:0], y[:0])
    assert model.predict_proba([]).shape == model.predict_proba(X[:0]).shape == (0, 2)


@pytest.mark.parametrize("module", [classifier, regressor])
def test_the_examples_in_the_docstrings(module):
    results = doctest.testmod(module)
    assert results.attempted and not results.failed
