"""The estimators inside River and scikit-learn, and without them."""

import copy

import numpy as np
import pytest
import river.checks
from river import compose, datasets, evaluate, feature_extraction, linear_model, metrics, preprocessing
from sklearn import calibration, model_selection, pipeline
from sklearn import datasets as sklearn_datasets
from sklearn.feature_extraction.text import HashingVectorizer
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import check_estimator

from tests.api.support import BITS, generate_labelled_frame, run_python
from tidemill import Classifier, Regressor

ESTIMATORS = [
    *(Classifier(kind, bits=12) for kind in (None, "logistic", "softmax", "svm", "fm")),
    *(Regressor(kind, bits=12) for kind in ("linear", "poisson", "fm")),
]
INAPPLICABLE_CHECKS = {
    "check_sample_weight_equivalence_on_dense_data": "One online pass depends on the order of the rows.",
    "check_sample_weight_equivalence_on_sparse_data": "One online pass depends on the order of the rows.",
    "check_estimator_tags_renamed": "River's base class has its own, unrelated _more_tags.",
}


@pytest.mark.parametrize("estimator", ESTIMATORS, ids=repr)
def test_scikit_learns_checks(estimator):
    results = check_estimator(estimator, expected_failed_checks=INAPPLICABLE_CHECKS, on_skip=None)
    assert sum(result["status"] == "passed" for result in results) > 50


@pytest.mark.parametrize("estimator", ESTIMATORS, ids=repr)
def test_rivers_checks(estimator):
    assert not estimator._unit_test_skips()
    river.checks.check_estimator(estimator)


def test_progressive_log_loss_is_below_rivers_logistic_regression():
    baseline = preprocessing.StandardScaler() | linear_model.LogisticRegression()
    loss, baseline_loss = (
        evaluate.progressive_val_score(datasets.Phishing(), model, metrics.LogLoss()).get()
        for model in (Classifier(bits=BITS), baseline)
    )
    assert loss < baseline_loss


@pytest.mark.parametrize(
    ("dataset", "model", "metric", "bounds"),
    [
        (datasets.ImageSegments(), Classifier(bits=BITS), metrics.Accuracy(), (0.85, 1)),
        (datasets.TrumpApproval(), Regressor(bits=BITS), metrics.MAE(), (0, 1)),
    ],
)
def test_river_pipelines_with_delayed_labels(dataset, model, metric, bounds):
    steps = compose.Discard("nothing") | preprocessing.StandardScaler() | model
    assert bounds[0] < evaluate.progressive_val_score(dataset, steps, metric, delay=5).get() < bounds[1]


def test_a_river_pipeline_can_be_cloned_copied_and_given_weights():
    steps = feature_extraction.BagOfWords(ngram_range=(1, 2)) | Classifier(bits=BITS, l2=0.001)
    for _ in range(50):
        steps.learn_one("win a prize", True)
        steps.learn_one("lunch at noon", False)
        steps.learn_one("lunch at noon", True, w=0)
    copied, cloned = copy.deepcopy(steps), steps.clone()
    assert copied.predict_proba_one("at noon") == steps.predict_proba_one("at noon")
    assert (copied.predict_one("a prize"), copied.predict_one("at noon")) == (True, False)
    assert cloned["Classifier"].l2 == 0.001
    assert cloned.predict_one("a prize") is None


def test_rivers_mini_batches_keep_the_index():
    X, y = generate_labelled_frame(100)
    X.index += 1000
    model = Classifier(bits=BITS)
    assert (model.predict_proba_many(X) == 0.5).all(axis=None)
    model.learn_many(X, y)
    assert model.predict_proba_many(X).index.equals(X.index)
    np.testing.assert_array_equal(model.predict_many(X), [model.predict_one(x) for x in X.to_dict("records")])


def test_scikit_learn_searches_pipelines_and_calibrates():
    X, y = sklearn_datasets.load_breast_cancer(return_X_y=True)
    steps = pipeline.make_pipeline(StandardScaler(), Classifier(bits=BITS))
    search = model_selection.GridSearchCV(steps, {"classifier__l1": [1e3, 0]}, cv=3, scoring="roc_auc")
    search.fit(X, y, classifier__sample_weight=np.ones(len(y)))
    assert search.best_params_ == {"classifier__l1": 0}
    assert search.best_score_ > 0.97
    assert calibration.CalibratedClassifierCV(Classifier(bits=BITS), cv=2).fit(X, y).score(X, y) > 0.9


def test_a_text_pipeline_of_sparse_matrices():
    steps = pipeline.make_pipeline(HashingVectorizer(), Classifier(bits=BITS))
    steps.fit(["win a prize", "lunch at noon"] * 50, ["spam", "ham"] * 50)
    assert steps.predict(["the prize", "noon"]).tolist() == ["spam", "ham"]


def test_optional_libraries_are_not_required_and_imports_are_lazy():
    script = """
import pickle, sys
sys.modules.update(dict.fromkeys(["river", "sklearn", "polars"]))
class NoPandas:
    def find_spec(name, *_):
        if name == "pandas":
            raise ModuleNotFoundError(name)
sys.meta_path.insert(0, NoPandas)
import tidemill
assert not {"numpy", "pyarrow", "numba", "pydantic"} & set(sys.modules)
assert all(getattr(tidemill, name) for name in tidemill.__all__)
rows, y = [{"x": row % 2} for row in range(100)], [row % 2 for row in range(100)]
for model in (tidemill.Classifier(bits=10), tidemill.Regressor(bits=10)):
    model.fit(rows, y).learn_one({"x": 1}, 1)
    print(round(pickle.loads(pickle.dumps(model)).predict_one({"x": 1})))
"""
    assert run_python("-c", script).split() == ["1", "1"]
