"""AIC and BIC, against statsmodels."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf

from tests.paths.commands import PathRun
from tests.paths.frames import generate_visits
from tidemill_models.paths.criteria import count_effective_rows
from tidemill_models.paths.losses import Response

FORMULA = "y ~ x + noise + site + control"


@pytest.mark.parametrize(
    "assignments",
    [
        ["model.kind=logistic", "path.lambdas=0"],
        ["model.kind=linear", "path.lambdas=0"],
        ["model.kind=linear", "path.lambdas=0", "path.max_cells=1000"],
        ["model.kind=linear", "path.terms=subsets"],
    ],
)
def test_unpenalised_criteria_equal_those_of_statsmodels(tmp_path, assignments):
    frame = generate_visits()
    is_logistic = "model.kind=logistic" in assignments
    expected = smf.logit(FORMULA, frame).fit(disp=0) if is_logistic else smf.ols(FORMULA, frame).fit()
    actual = PathRun(tmp_path / "out", frame, "path.folds=0", *assignments).read_table("penalties").iloc[-1]
    assert (actual.aic, actual.bic) == pytest.approx((expected.aic, expected.bic), rel=1e-9)


def test_a_criterion_chooses_its_minimum_without_folds(tmp_path):
    frame, counts = generate_visits(), {}
    frame = frame.join(pd.DataFrame(np.random.default_rng(1).normal(size=(600, 15))).add_prefix("noise"))
    for name in ("aic", "bic"):
        run = PathRun(tmp_path / name, frame, f"path.choose={name}", "path.folds=0", "path.count=40")
        assert run.details["chosen"][name] == pytest.approx(run.read_table("penalties")[name].min())
        counts[name] = run.details["chosen"]["nonzeros"]
    assert 2 <= counts["bic"] < counts["aic"]


def test_a_criterion_does_not_choose_an_interpolating_model(tmp_path):
    frame = pd.DataFrame(np.random.default_rng(0).normal(size=(20, 41))).add_prefix("x")
    run = PathRun(tmp_path / "out", frame.rename(columns={"x0": "y"}), "model.kind=linear", "path.choose=aic")
    assert run.details["chosen"]["nonzeros"] <= 10 < run.read_table("penalties").nonzeros.max()


def test_effective_size_ignores_the_scale_of_weights_and_uninformative_rows():
    labels = np.repeat([0.0, 1.0], 50)
    assert count_effective_rows(Response("squared", labels, np.full(100, 7.0))) == pytest.approx(100)
    sample = Response("logistic", labels, np.repeat([100.0, 1.0], 50))
    assert count_effective_rows(sample, np.full(100, -12.0)) == pytest.approx(5050, rel=1e-3)
