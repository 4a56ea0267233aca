"""Every input form of the same events trains the same model."""

import collections
import datetime
import decimal
import itertools
import multiprocessing
import pickle
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import scipy.sparse
from hypothesis import Phase, example, given, settings
from hypothesis import strategies as st

import tidemill
from tests.api.support import BITS, generate_labelled_frame
from tidemill import Classifier, InvalidInput, Regressor
from tidemill.api import trainer
from tidemill.api.records import serialize_event
from tidemill.api.scorer import Scorer
from tidemill.api.trainer import Trainer
from tidemill.settings.loading import load_settings

SHORT_WARMUP = {"sampler.warm_up": 100}
MODELS = {
    "logistic": (Classifier, {}),
    "softmax": (Classifier, {"kind": "softmax"}),
    "svm": (Classifier, {"kind": "svm"}),
    "fm": (Classifier, {"kind": "fm"}),
    "lasso": (Classifier, {"l1": 0.01, "l2": 0.001}),
    "automatic l1": (Classifier, {"l1": "auto"}),
    "local": (Classifier, {"sampler": "local", "settings": SHORT_WARMUP}),
    "case-control": (Classifier, {"sampler": "case-control", "settings": SHORT_WARMUP, "seed": 3}),
    "bootstrap": (Classifier, {"settings": {"model": {"error_bars": "bootstrap", "replicas": 3}}}),
    "crossed": (Classifier, {"crosses": [("x", "site"), ("site", "visits")], "numeric": "linear"}),
    "linear": (Regressor, {}),
    "poisson": (Regressor, {"kind": "poisson"}),
    "ratings": (Regressor, {"kind": "fm"}),
}


def predict_batch(model, X):
    return model.predict_proba(X) if isinstance(model, Classifier) else model.predict(X)


def predict_event(model, x):
    if isinstance(model, Classifier):
        return [probability for _, probability in sorted(model.predict_proba_one(x).items())]
    return model.predict_one(x)


@pytest.mark.parametrize("name", MODELS)
def test_rows_and_batches_train_the_same_model(name):
    estimator, arguments = MODELS[name]
    X, y = generate_labelled_frame(1300)
    rows, weights = X.to_dict("records"), np.random.default_rng(0).integers(0, 4, len(y))
    unchunked, chunked, buffered, interleaved = (estimator(bits=BITS, **arguments) for _ in range(4))
    unchunked.partial_fit(X, y, sample_weight=weights)
    for index, start in enumerate(range(0, len(y), 97)):
        part = slice(start, start + 97)
        chunked.partial_fit(rows[part] if index % 2 else X[part], y[part], sample_weight=weights[part])
    for x, label, weight in zip(rows, y, weights, strict=True):
        buffered.learn_one(x, label, weight)
        predict_event(interleaved, x)
        interleaved.learn_one(x, label, weight)

    expected = predict_batch(unchunked, X)
    assert np.ptp(expected, axis=0).min() > 0.2
    for model in (chunked, pickle.loads(pickle.dumps(buffered)), buffered, interleaved):
        np.testing.assert_array_equal(predict_batch(model, rows), expected)
    np.testing.assert_array_equal([predict_event(unchunked, x) for x in rows[:50]], expected[:50])


def test_an_estimator_matches_a_replay(tmp_path):
    X, y = generate_labelled_frame(20_000)
    X.assign(y=y).to_csv(tmp_path / "events.csv", index=False)
    overrides = {"features.bits": BITS, "sampler.kind": "local"}
    tidemill.replay(tmp_path / "events.csv", label="y", out=tmp_path / "run", settings=overrides)
    model = Classifier(settings=overrides)
    progressive = [
        model.progressive(X[:300].to_dict("records"), y[:300]),
        model.progressive(X[300:], y[300:]),
    ]
    written = pd.read_parquet(tmp_path / "run/predictions").prediction
    np.testing.assert_array_equal(np.concatenate(progressive)[:, 1], written)
    np.testing.assert_array_equal(model.predict_proba(X), tidemill.load(tmp_path / "run").predict_proba(X))


FORMS = {
    "polars": pl.from_pandas,
    "arrow table": lambda X: pa.concat_tables([pa.table(X[:70]), pa.table(X[70:])]),
    "arrow batch": pa.RecordBatch.from_pandas,
    "nullable": lambda X: X.convert_dtypes(),
    "arrow-backed": lambda X: X.convert_dtypes(dtype_backend="pyarrow"),
    "categorical": lambda X: X.astype({"site": "category"}),
    "objects": lambda X: X.astype(object),
    "reordered": lambda X: X[X.columns[::-1]].rename(columns=str.upper),
    "indexed": lambda X: X.set_index(np.arange(len(X))[::-1] * 3),
    "numbers as text": lambda X: X.assign(x=[str(x) if row % 2 else x for row, x in enumerate(X.x)]),
    "generator": lambda X: (x for x in X.to_dict("records")),
    "series": lambda X: pd.Series(X.to_dict("records")),
    "omitted nulls": lambda X: [{key: x for key, x in row.items() if x == x} for row in X.to_dict("records")],
    "structured": lambda X: X.to_records(index=False),
}


@pytest.mark.parametrize("form", FORMS)
def test_forms_of_a_table(form):
    X, y = generate_labelled_frame(300)
    expected = Classifier(bits=BITS).fit(X, y).predict_proba(X)
    model = Classifier(bits=BITS).fit(FORMS[form](X), y)
    np.testing.assert_array_equal(model.predict_proba(FORMS[form](X)), expected)
    np.testing.assert_array_equal(model.predict_proba(X), expected)


def test_arrays_matrices_and_numbered_dicts_agree():
    X = scipy.sparse.random_array((400, 6), density=0.5, rng=0).toarray()
    y = X[:, 0] > X[:, 1]
    expected = Classifier(bits=BITS).fit(X, y).predict_proba(X)
    forms = [X.tolist(), np.asfortranarray(X), pd.DataFrame(X), [dict(enumerate(row)) for row in X]]
    for form in [*forms, scipy.sparse.csr_matrix(X), scipy.sparse.coo_array(X)]:
        model = Classifier(bits=BITS).fit(form, y)
        np.testing.assert_array_equal(model.predict_proba(form), expected)
        np.testing.assert_array_equal(model.predict_proba(X), expected)


def test_array_columns_match_the_first_batch_by_position():
    X, y = generate_labelled_frame(300)
    named, unnamed = Classifier(bits=BITS).fit(X, y), Classifier(bits=BITS).fit(X.to_numpy(), y)
    np.testing.assert_array_equal(named.predict_proba(X.to_numpy()), named.predict_proba(X))
    np.testing.assert_array_equal(unnamed.predict_proba(X), unnamed.predict_proba(X.to_numpy()))
    assert list(named.feature_names_in_) == list(X.columns)
    with pytest.raises(InvalidInput, match="none of the model's columns"):
        named.predict(X.add_prefix("other_"))


def test_a_wide_matrix_is_read_as_a_libsvm_file(tmp_path):
    X = scipy.sparse.random_array((600, 500), density=0.04, rng=0, format="csr")
    X.data = X.data.round(3) + 1
    y = (X[:, :25].sum(axis=1) > 0).astype(int)
    lines = [
        " ".join(f"{key}:{value}" for key, value in zip(row.indices, row.data, strict=True)) for row in X
    ]
    (tmp_path / "wide.libsvm").write_text("".join(f"{a} {b}\n" for a, b in zip(y, lines, strict=True)))
    tidemill.replay(
        tmp_path / "wide.libsvm", label="y", out=tmp_path / "run", settings={"features.bits": BITS}
    )

    model = pickle.loads(pickle.dumps(Classifier(bits=BITS).partial_fit(X, y)))
    assert model.score(X, y) > 0.85
    np.testing.assert_array_equal(model.predict_proba(X), tidemill.load(tmp_path / "run").predict_proba(X))
    np.testing.assert_array_equal(model.predict_proba(X.toarray()), model.predict_proba(X.tocsc()))
    with pytest.raises(InvalidInput, match="only matrices"):
        model.predict_one({3: 1.0})


def test_python_values_match_their_columns():
    start = pd.Timestamp("2024-03-01 23:30", tz="Asia/Tokyo")
    rows = [
        {
            "when": None if row % 9 == 0 else start + pd.Timedelta(hours=7 * row),
            "day": datetime.date(2024, 1 + row % 12, 3),
            "wait": datetime.timedelta(seconds=row % 13),
            "price": decimal.Decimal(row % 5) / 4,
            "flag": row % 3 == 0,
            "raw": b"\xff" if row % 2 else b"\xfe",
            "tags": ["a", "b", "c"][: row % 4],
            "user": {"age": row % 50, "city": 'the "old" one' if row % 2 else "new"},
        }
        for row in range(200)
    ]
    y, frame = np.arange(200) % 2, pd.DataFrame(rows)
    expected = Classifier(bits=BITS).fit(frame, y).predict_proba(frame)
    for form in (rows, frame.to_dict("records")):
        np.testing.assert_array_equal(Classifier(bits=BITS).fit(form, y).predict_proba(form), expected)


def test_tuple_keys_and_big_integers_are_learned():
    model = Classifier(bits=BITS, categorical=["id"])
    for row in range(200):
        model.learn_one(collections.Counter({("a", "b"): 1, "id": 2**70 + row % 2}), row % 2)
    assert [model.predict_one({("a", "b"): 1, "id": str(2**70 + last)}) for last in (0, 1)] == [0, 1]


SCALARS = st.one_of(
    st.none(),
    st.booleans(),
    st.integers(-(2**53), 2**53),
    st.floats(-1e30, 1e30).filter(lambda number: number == 0 or abs(number) > 1e-100),
    st.sampled_from(
        ["", "NA", " 7 ", "7.0", "red", "2024-05-06T07:08:09Z", "one two three four", 'a"b', "é,}"]
    ),
)
NAMES = st.sampled_from(["a", "A", "b", "c", "cat", "words", "skipped", "é", "d.e"])
NESTED = st.one_of(st.lists(st.sampled_from("xyz")), st.dictionaries(st.sampled_from("ef"), SCALARS))
EVENTS = st.dictionaries(NAMES, SCALARS) | st.dictionaries(st.sampled_from(["a", "d"]), SCALARS | NESTED)


@settings(max_examples=100, phases=[Phase.explicit, Phase.generate])
@given(st.lists(st.tuples(EVENTS, st.booleans()), max_size=25))
@example([({"A": 1, "a": True}, False), ({"A": 2, "a": 5.5e-06}, False)])
@example([({"c": False}, False), ({"c": 0, "d": []}, False), ({"d": None}, False), ({"d": False}, True)])
def test_record_and_table_encoding_agree_for_any_events(steps):
    overrides = {
        "features": {"bits": 10, "crosses": [("a", "cat"), ("b", "a")]},
        "data": {"categorical": ["cat"], "text": ["words"], "ignore": ["skipped"]},
    }
    by_row, by_table = (Trainer(load_settings(overrides=overrides)) for _ in range(2))
    for index, (event, should_predict) in enumerate(steps):
        record = serialize_event(event, 10_000)
        table = by_table.to_table([record])
        if should_predict:
            assert by_row.predict_record(record) == by_row.predict_live([table]).predictions[0]
            assert (
                by_row.predict_chunks([[record]]).predictions == by_table.predict_chunks([table]).predictions
            )
        by_row.learn_record(record, index % 2, 1)
        by_table.learn_tables([table], np.array([index % 2.0]), np.ones(1))
    with by_row.flush_and_lock():
        np.testing.assert_array_equal(by_row.learner.table, by_table.learner.table)


def test_flat_dicts_never_become_a_table(monkeypatch):
    monkeypatch.delattr(Scorer, "to_table")
    X, y = generate_labelled_frame(600)
    model = Classifier(bits=BITS)
    for x, label in zip(X.to_dict("records"), y, strict=True):
        model.predict_proba_one(x | {"unknown": 1})
        model.learn_one(x, label)
    assert model.predict_one({"x": 3.0}) == 1


def test_one_hot_dicts_and_the_limit_on_columns():
    random = np.random.default_rng(0)
    rows = [{f"word{number}": 1 for number in random.zipf(1.3, 5) % 300} for _ in range(500)]
    y, frame = [int("word2" in row) for row in rows], pd.DataFrame(rows)
    model = Classifier(bits=BITS).partial_fit(rows, y)
    np.testing.assert_array_equal(
        model.predict_proba(rows), Classifier(bits=BITS).partial_fit(frame, y).predict_proba(frame)
    )
    with pytest.warns(UserWarning, match="20,000 columns"):
        model.partial_fit([{f"{row}-{key}": 1 for key in range(500)} for row in range(80)], np.arange(80) % 2)
    assert model.score(rows, y) > 0.9


@pytest.mark.parametrize(("id_count", "expected"), [(10, False), (10**6, True)])
def test_huge_pages_depend_on_the_feature_count_and_leave_predictions_unchanged(id_count, expected):
    random = np.random.default_rng(0)
    X, y = pd.DataFrame({"id": random.integers(id_count, size=20_000)}), random.integers(2, size=20_000)
    by_table, by_record = (Classifier(bits=18, categorical=["id"]) for _ in range(2))
    by_table.partial_fit(X, y)
    by_record.partial_fit(X.to_dict("records"), y)
    np.testing.assert_array_equal(by_table.predict_proba(X), by_record.predict_proba(X))
    assert by_table._trainer.learner.has_huge_pages == expected
    assert pickle.loads(pickle.dumps(by_table))._trainer.learner.has_huge_pages == expected


def test_a_first_batch_with_many_features_is_learned_on_huge_pages():
    model = Classifier(bits=18, categorical=["id"])
    model.partial_fit(pd.DataFrame({"id": np.arange(1000)}), np.arange(1000) % 2)
    with model._trainer.flush_and_lock():
        assert model._trainer.learner.has_huge_pages


def test_partial_fit_works_after_the_main_thread_has_ended():
    """The interpreter has then shut down the pool of training threads."""
    program = """
import atexit, numpy, tidemill
X, model = numpy.linspace(-1, 1, 1000)[:, None], tidemill.Classifier(bits=10)
X = numpy.random.default_rng(0).permutation(X)
model.partial_fit(X, X[:, 0] > 0)
atexit.register(lambda: print(model.partial_fit(X, X[:, 0] > 0).predict([[-1.0], [1.0]]).tolist()))
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "[False, True]\n"


@pytest.fixture
def slow_training(monkeypatch):
    """Delay the training of tables, so that it outlasts the call that starts it."""
    start_computation = trainer.start_computation
    monkeypatch.setattr(
        trainer,
        "start_computation",
        lambda function: start_computation(lambda: time.sleep(0.05) or function()),
    )


def read_in_forked_process(model, X):
    context = multiprocessing.get_context("fork")
    results = context.SimpleQueue()
    process = context.Process(target=lambda: results.put(model.predict_proba(X[:5])), daemon=True)
    process.start()
    process.join(60)
    assert process.exitcode == 0
    return results.get()


@pytest.mark.parametrize(
    "read_model",
    [
        lambda model, X: model.predict_proba(X),
        lambda model, X: model.coef_,
        lambda model, X: model.predict_proba_one({"0": 1.0})[1],
        lambda model, X: model.progressive(X, X[:, 0] > 0),
        lambda model, X: model.learn_one({"0": 1.0}, 1) or model.predict_proba_one({"0": 1.0})[1],
        lambda model, X: pickle.loads(pickle.dumps(model)).predict_proba(X),
        read_in_forked_process,
    ],
)
def test_reading_a_model_waits_for_its_training_on_a_copy_of_the_input(slow_training, read_model):
    X = np.random.default_rng(0).normal(size=(2000, 3))
    y, weights = (X[:, 0] > X[:, 1]).astype(int), np.linspace(1, 2, len(X))
    inline, background = Classifier(bits=BITS), Classifier(bits=BITS)
    for start in range(0, len(X), 100):
        inline.partial_fit(
            *(part[start : start + 100] for part in (X, y)), [0, 1], weights[start : start + 100]
        )
    expected, copy = read_model(inline, X), X.copy()
    background.partial_fit(copy, y, [0, 1], weights)
    copy[:], y[:], weights[:] = 0, 0, 0
    np.testing.assert_array_equal(read_model(background, X), expected)


def test_buffered_arrays_are_learned_in_order_from_copies():
    random = np.random.default_rng(0)
    X = random.normal(size=(12_000, 3)).astype(np.float32).astype(np.float64)
    y, weights = (X[:, 0] > X[:, 1]).astype(int), random.uniform(1, 2, len(X))
    whole, buffered = Classifier(bits=BITS).partial_fit(X, y, sample_weight=weights), Classifier(bits=BITS)
    bounds = [0, 1000, 1700, 1701, 1800, 2000, 4000, 6000, 8000, 11_000, 11_900, 12_000]
    for start, stop in itertools.pairwise(bounds):
        rows, labels, row_weights = (part[start:stop].copy() for part in (X, y, weights))
        if stop - start == 1:
            buffered.learn_one(dict(enumerate(rows[0])), labels[0], row_weights[0])
        else:
            rows = rows.astype(np.float32) if start == 2000 else np.asfortranarray(rows)
            buffered.partial_fit(rows, labels, sample_weight=row_weights)
        rows[:], labels[:], row_weights[:] = 0, 0, 0
    np.testing.assert_array_equal(buffered.predict_proba(X), whole.predict_proba(X))


def test_pickles_with_the_former_attribute_names_load():
    classifier, regressor = Classifier(bits=BITS), Regressor("poisson", bits=BITS)
    for model, name, former_name in [
        (classifier, "_warmup_buffer", "_opening"),
        (regressor, "_min_label", "_least"),
    ]:
        model.learn_one({"x": 1}, 1)
        vars(model)[former_name] = vars(model).pop(name)
    classifier, regressor = pickle.loads(pickle.dumps((classifier, regressor)))
    classifier.learn_one({"x": 2}, 2)
    regressor.learn_one({"x": 2}, 2)
    assert classifier.classes_.tolist() == [1, 2]


def test_threads_may_share_an_estimator():
    X, y = generate_labelled_frame(400)
    model, rows = Classifier(bits=BITS).fit(X, y), X.to_dict("records")
    with ThreadPoolExecutor(4) as pool:
        actual = list(pool.map(lambda x: model.predict_proba_one(x)[1], rows))
    np.testing.assert_array_equal(actual, model.predict_proba(X)[:, 1])
