import numpy as np
import pyarrow as pa
import pytest
from river import tree
from sklearn.linear_model import SGDRegressor

from tests.challengers.support import (
    BASE_RATE,
    FAILING,
    NETWORK,
    TREE,
    add_prefix,
    build_engine,
    generate_events,
    process_steps,
    split_steps,
)
from tests.engine.support import create_batch, predict_table
from tidemill.commands import SetLearning
from tidemill.errors import TidemillError, UsageError
from tidemill.steps import Step

FOREST = ["kind=river", "class=river.forest.ARFClassifier", "params.n_models=3"]
SAMPLED = ["sampler.kind=local", "sampler.c=2", "sampler.warm_up=100"]


@pytest.mark.parametrize("late_labels", [False, True])
@pytest.mark.parametrize("model", [FOREST, NETWORK], ids=["river", "sklearn"])
def test_predictions_are_independent_of_batch_size_and_resumes(model, late_labels):
    assignments, table = [*add_prefix("model", model), *SAMPLED], generate_events(600)
    reference = build_engine(*assignments, late_labels=late_labels)
    expected = process_steps(reference, split_steps(table, 600, late_labels))
    assert reference.get_summary()["learned"] > 100

    steps, actual = split_steps(table, 7, late_labels), []
    resumed = build_engine(*assignments, late_labels=late_labels)
    for start in range(0, len(steps), 20):
        state, resumed = resumed.get_state(), build_engine(*assignments, late_labels=late_labels)
        resumed.set_state(state)
        actual.append(process_steps(resumed, steps[start : start + 20]))
    assert pa.concat_tables(actual).equals(expected)
    assert resumed.get_summary() == reference.get_summary()
    assert predict_table(resumed, table.slice(3, 1)).equals(predict_table(reference, table).slice(3, 1))


def compute_z_scores(table, names):
    """Return the columns `names` as the encoder standardises them, with no spline features."""
    rows = build_engine("features.numeric=linear").preprocessor.encoder.encode(table.select(names)).rows
    return np.array(
        [rows.values[start:end] for start, end in zip(rows.starts, rows.ends, strict=True)], float
    )


def test_an_uncalibrated_river_model_matches_river():
    table = generate_events(800).drop_columns("site")
    actual = process_steps(
        build_engine(*add_prefix("model", TREE), "model.calibrate=false"), split_steps(table, 300)
    )["prediction"]
    reference, expected = tree.HoeffdingTreeClassifier(grace_period=50, delta=0.01), []
    for row, label in zip(compute_z_scores(table, ["a", "b", "noise"]), table["y"].to_pylist(), strict=True):
        expected.append(reference.predict_proba_one(dict(enumerate(row))).get(True, 0))
        reference.learn_one(dict(enumerate(row)), bool(label))
    np.testing.assert_allclose(actual[100:], expected[100:], atol=1e-5)


def test_a_weighted_regressor_matches_scikit_learn():
    random = np.random.default_rng(0)
    x, weights = random.normal(size=200), random.integers(1, 4, 200).astype(float)
    table = pa.RecordBatch.from_pydict({"x": x, "w": weights, "y": 3 * x + 1})
    model = [
        "kind=sklearn",
        "class=sklearn.linear_model.SGDRegressor",
        "params.random_state=1",
        "batch_rows=50",
    ]
    actual = process_steps(
        build_engine(*add_prefix("model", model), "model.inputs=1", "data.weight=w"), split_steps(table, 33)
    )
    reference, inputs = SGDRegressor(random_state=1), compute_z_scores(table, ["x"])
    expected = []
    for start in (0, 50, 100):
        rows = slice(start, start + 50)
        reference.partial_fit(inputs[rows], 3 * x[rows] + 1, sample_weight=weights[rows])
        expected += list(reference.predict(inputs[start + 50 : start + 100]))
    np.testing.assert_allclose(actual["prediction"][100:], expected[50:], rtol=1e-9)


@pytest.mark.parametrize("calibrate", ["true", "false"])
@pytest.mark.parametrize(
    "sampler", [["kind=case-control"], ["kind=local", "c=1"], ["kind=local", "c=5"]], ids=str
)
def test_probabilities_are_calibrated_under_each_sampler(sampler, calibrate):
    labels = (np.random.default_rng(0).random(20_000) < 0.02).astype(np.int64)
    engine = build_engine(
        *add_prefix("model", BASE_RATE), *add_prefix("sampler", sampler), f"model.calibrate={calibrate}"
    )
    table = pa.RecordBatch.from_pydict({"y": labels})
    predictions = process_steps(engine, split_steps(table, 5000))["prediction"]
    assert engine.get_summary()["learned"] < 0.15 * len(labels)
    assert np.mean(predictions[10_000:]) == pytest.approx(labels.mean(), rel=0.15)


def test_an_uninformative_estimator_has_the_loss_of_its_pilot():
    table, pilot = generate_events(10_000, interaction=0), build_engine()
    adapter = build_engine(*add_prefix("model", BASE_RATE), "sampler.kind=local")
    for engine in (pilot, adapter):
        process_steps(engine, split_steps(table, 5000))
    assert adapter.get_summary()["log_loss"] == pytest.approx(pilot.get_summary()["log_loss"], rel=0.01)


def test_a_forest_learns_from_categories_and_assigns_no_input_to_ids():
    random = np.random.default_rng(0)
    left, right = random.choice(["a", "b", "c"], (2, 3000))
    ids = [f"user-{number}" for number in range(3000)]
    labels = (left == "a") & (right != "a")
    table = pa.RecordBatch.from_pydict(
        {"left": left, "right": right, "user": ids, "y": labels.astype(np.int64)}
    )
    engine = build_engine(*add_prefix("model", FOREST), "model.params.n_models=10")
    process_steps(engine, split_steps(table, 1000))
    assert engine.get_summary()["auc"] > 0.97
    assert engine.get_predictor().count_nonzeros() == 6
    assert {entry["feature"] for entry in engine.get_predictor().get_top_features(2)} == {"left=a", "right=a"}


def test_a_regression_tree_predicts_numbers_and_reports_its_top_feature():
    table = generate_events(1500)
    table = table.set_column(4, "y", pa.array(10.0 * (table["b"].to_numpy() > 0)))
    engine = build_engine("model.kind=river", "model.class=river.tree.HoeffdingTreeRegressor")
    process_steps(engine, split_steps(table, 500))
    assert np.abs(predict_table(engine, table)["prediction"].to_numpy() - table["y"].to_numpy()).mean() < 1.5
    assert engine.get_predictor().get_top_features(1)[0]["feature"] == "b"


@pytest.mark.parametrize("model", [TREE, NETWORK], ids=["river", "sklearn"])
def test_multiclass_learning_is_independent_of_batch_size_and_accepts_late_classes(model):
    table = generate_events(2000)
    labels = np.where(table["a"].to_numpy() > 0, "high", "low").astype(object)
    labels[(np.arange(2000) > 300) & (table["site"].to_numpy(False) == "south")] = "south"
    table = table.set_column(4, "y", pa.array(labels))
    engines = [
        build_engine(*add_prefix("model", model), "model.target=classes", "model.max_classes=9")
        for _ in range(2)
    ]
    expected = process_steps(engines[0], split_steps(table, 2000))
    actual = process_steps(engines[1], split_steps(table, 37))
    assert expected.equals(actual)
    assert np.mean(expected["prediction"].to_numpy()[-200:] == labels[-200:]) > 0.85
    np.testing.assert_allclose(
        engines[0].get_predictor().predict(table).predictions.sum(axis=1), 1, rtol=1e-6
    )


def test_features_beyond_model_inputs_are_ignored_with_a_warning(caplog):
    engine = build_engine(*add_prefix("model", TREE), "model.inputs=2")
    process_steps(engine, split_steps(generate_events(300), 100))
    assert engine.get_predictor().count_nonzeros() == 2
    assert caplog.text.count("All 2 of model.inputs are in use") == 1


def test_outliers_and_empty_events_give_finite_predictions():
    engine = build_engine(*add_prefix("model", NETWORK))
    outliers = pa.RecordBatch.from_pydict({"a": [2e19, np.nan, np.inf, None], "y": [1, 0, 0, 1]})
    empty = pa.RecordBatch.from_pydict({"y": [0, 1]})
    tables = outliers, generate_events(200), outliers, empty
    predictions = process_steps(engine, [Step(create_batch(table)) for table in tables])
    assert np.isfinite(predictions["prediction"]).all()


def test_an_unsupervised_model_does_not_learn_while_paused_or_predicting():
    engine = build_engine("model.kind=river", "model.class=river.cluster.KMeans", label=None)
    table = generate_events(100).drop_columns("y")
    process_steps(engine, split_steps(table, 50))
    before = predict_table(engine, table)
    engine.process_step(Step(commands=[SetLearning(id=1, kind="pause")]))
    process_steps(engine, split_steps(generate_events(100, seed=1).drop_columns("y"), 50))
    assert engine.version == 100
    assert predict_table(engine, table).equals(before)


def test_a_main_model_failure_reports_the_class_and_the_error():
    engine = build_engine(*add_prefix("model", FAILING))
    with pytest.raises(TidemillError, match="FailingClassifier failed with RuntimeError: injected fault"):
        process_steps(engine, split_steps(generate_events(200), 200))


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (["kind=river"], "needs model.class"),
        (["class=river.tree.HoeffdingTreeClassifier"], "need model.kind=river or sklearn"),
        (["kind=river", "class=ARFClassifier"], "needs its module"),
        (["kind=river", "class=rivers.tree.Tree"], "Cannot import"),
        (["kind=river", "class=river.forest.ARFClasifier"], "Did you mean 'ARFClassifier'"),
        (["kind=river", "class=math.sqrt"], "has no class sqrt"),
        ([*FOREST, "params.n_model=3"], "Did you mean 'n_models'"),
        ([*FOREST, "l1=0.1"], "do not apply"),
        ([*FOREST, "target=number"], "set model.target=binary"),
        ([*FOREST, "transforms=[{params={}}]"], "needs a class"),
        (["kind=sklearn", "class=sklearn.ensemble.RandomForestClassifier"], "partial_fit"),
        (["kind=sklearn", "class=river.forest.ARFClassifier"], "partial_fit"),
        (["kind=river", "class=sklearn.linear_model.SGDClassifier"], "learn_one"),
        (["kind=river", "class=river.cluster.KMeans"], "Omit --label"),
        (["kind=river", "class=river.linear_model.LogisticRegression", "target=classes"], "only two classes"),
        (["kind=path"], "is for challengers"),
    ],
)
def test_invalid_model_settings_raise_before_any_event(model, message):
    with pytest.raises(UsageError, match=message):
        build_engine(*add_prefix("model", model))


def test_data_weight_raises_if_the_estimator_has_no_row_weights():
    with pytest.raises(UsageError, match="takes no row weights"):
        build_engine(*add_prefix("model", FOREST), "data.weight=w")
