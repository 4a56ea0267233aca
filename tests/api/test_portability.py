"""Pickles of loaded models, and the coefficients and saved directories of estimators."""

import pickle
import shutil

import numpy as np
import pytest
from scipy import sparse

import tidemill
from tests.api.support import BITS, generate_labelled_frame
from tests.serving.support import start_server

SLOPES = np.array([2.0, -0.03, 0.0, 1.5])


def generate_matrix(row_count=4000):
    random = np.random.default_rng(0)
    X = random.normal([1, 500, 0, 0], [1, 50, 3, 1], (row_count, 4))
    X[:, 3] = X[:, 3] > 0
    return X, X @ SLOPES + 14 + random.normal(0, 0.3, row_count)


@pytest.mark.parametrize(
    "settings", [{}, {"model.kind": "river", "model.class": "river.linear_model.LogisticRegression"}]
)
def test_loaded_model_pickles_after_its_directory_is_deleted(settings, tmp_path, monkeypatch):
    monkeypatch.setenv("TIDEMILL_TRUST_PICKLE", "1")
    X, y = generate_labelled_frame(600)
    X.assign(y=y).to_parquet(path := tmp_path / "events.parquet")
    tidemill.replay(path, label="y", out=tmp_path / "run", settings=settings | {"features.bits": BITS})
    model = tidemill.load(tmp_path / "run")
    shutil.rmtree(tmp_path / "run")
    restored = pickle.loads(pickle.dumps(pickle.loads(pickle.dumps(model))))
    np.testing.assert_array_equal(restored.predict(X), model.predict(X))
    assert (restored.version, restored.summary()) == (model.version, model.summary())


def test_coefficients_of_a_linear_model_give_its_margin():
    X, y = generate_matrix()
    regressor = tidemill.Regressor(numeric="linear", bits=BITS).fit(X, y)
    np.testing.assert_allclose(X @ regressor.coef_ + regressor.intercept_, regressor.predict(X), atol=1e-4)
    for labels, options in [
        (y > 2, {}),
        (np.where(y > 2, "a", "b"), {"positive": "a"}),
        (np.where(y > 2, "a", "b"), {"kind": "softmax"}),
    ]:
        model = tidemill.Classifier(numeric="linear", l2=1e-3, bits=BITS, **options).fit(X, labels)
        margins = X @ model.coef_.T + model.intercept_
        np.testing.assert_allclose(margins, model.decision_function(X)[:, None], atol=1e-3)


def test_coefficients_include_the_slope_of_each_curve():
    X, y = generate_matrix()
    model = tidemill.Regressor(bits=BITS).fit(X, y)
    np.testing.assert_allclose(model.coef_ * X.std(axis=0), SLOPES * X.std(axis=0), atol=0.1)
    assert np.mean(X @ model.coef_ + model.intercept_) == pytest.approx(y.mean(), abs=0.1)
    classifier = tidemill.Classifier(bits=BITS).fit(X, 2 - np.digitize(y, [0, 3]))
    assert (classifier.coef_.shape, classifier.intercept_.shape) == ((3, 4), (3,))
    assert list(np.argsort(classifier.coef_[:, 0])) == [2, 1, 0]


def test_coefficients_of_a_wide_sparse_matrix_follow_its_columns():
    X = sparse.random(2000, 300, density=0.05, format="csr", random_state=0)
    model = tidemill.Regressor(numeric="linear").fit(X, 5 * X[:, 280].toarray()[:, 0])
    np.testing.assert_allclose(X @ model.coef_ + model.intercept_, model.predict(X), atol=1e-4)
    assert model.coef_.argmax() == 280


def test_unfitted_and_factorized_models_have_no_coefficients():
    assert not hasattr(tidemill.Regressor(), "coef_")
    assert not hasattr(tidemill.Regressor("fm", bits=BITS).fit(*generate_matrix(50)), "intercept_")


@pytest.mark.parametrize(
    ("kind", "names"), [(None, [0, 1]), ("logistic", ["kept", "lost"]), ("softmax", ["b", "a"])]
)
def test_saved_estimator_is_loaded_and_continued_by_a_run(kind, names, tmp_path):
    X, y = generate_labelled_frame(1500)
    labels, saved = np.array(names)[y], tmp_path / "saved"
    estimator = tidemill.Classifier(kind, bits=BITS).partial_fit(X[:1000], labels[:1000])
    estimator.save(saved)

    def assert_same_predictions(model):
        order = np.argsort(model.classes) if model.classes else [0, 1]
        np.testing.assert_array_equal(model.predict_proba(X)[:, order], estimator.predict_proba(X))

    assert tidemill.load(saved).version == 1000
    assert_same_predictions(tidemill.load(saved))

    X.assign(y=labels)[1000:].to_parquet(path := tmp_path / "later.parquet")
    tidemill.replay(path, label="y", out=tmp_path / "run", start_from=saved)
    estimator.partial_fit(X[1000:], labels[1000:])
    assert_same_predictions(tidemill.load(tmp_path / "run"))

    with pytest.raises(tidemill.UsageError, match="never overwritten"):
        estimator.save(saved)
    with pytest.raises(tidemill.UsageError, match="Cannot resume"):
        tidemill.replay(path, label="y", out=saved)


def test_saved_regressor_is_served(tmp_path):
    X, y = generate_matrix(300)
    estimator = tidemill.Regressor(bits=BITS).fit(X, y)
    estimator.save(tmp_path / "saved")
    with start_server(tmp_path / "saved") as server:
        response = server.predict([{str(index): value for index, value in enumerate(X[0].tolist())}])
        assert server.client.get("/").status_code == server.client.get("/metrics").status_code == 200
    assert response == {"predictions": pytest.approx(estimator.predict(X[:1])), "model_version": 300}
