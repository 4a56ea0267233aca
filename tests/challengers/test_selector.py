import numpy as np
import pyarrow as pa
import pytest

from tests.challengers.support import (
    FAILING,
    HIGH_L2,
    add_prefix,
    build_engine,
    generate_events,
    process_steps,
    split_steps,
)
from tests.engine.support import predict_table
from tidemill.commands import Rollback
from tidemill.engine.engine import Engine
from tidemill.errors import UsageError
from tidemill.steps import Step
from tidemill_models.learners.protocol import compute_row_losses

CANDIDATE = ["challengers.candidate.kind=logistic", "challengers.candidate.promote=true"]
FAILING_CHALLENGER = add_prefix("challengers.failing", FAILING)
REFIT = [*add_prefix("challengers.refit", ["kind=path", "refit_every=1500"]), "path.count=10", "path.folds=3"]
TABLE = generate_events(8000, interaction=0, intercept=-1)


def train_engine(*assignments, late_labels=False):
    """Return an engine that has processed `TABLE`, and its predictions."""
    engine = build_engine(*assignments, late_labels=late_labels)
    return engine, process_steps(engine, split_steps(TABLE, 4000, late_labels))


def restart_engine(engine):
    restarted = Engine(engine.settings)
    restarted.set_state(engine.get_state())
    return restarted


def test_challengers_learn_as_standalone_models_and_are_compared_row_by_row():
    engine, served = train_engine(HIGH_L2, "challengers.candidate.sampler.kind=local")
    main, main_scores = train_engine(HIGH_L2)
    candidate, candidate_scores = train_engine("sampler.kind=local")
    assert served.equals(main_scores)
    summary = engine.get_summary()
    assert {key: summary[key] for key in main.get_summary()} == main.get_summary()
    candidate_summary = summary["challengers"]["candidate"]
    for key in ("log_loss", "learned"):
        assert candidate_summary[key] == candidate.get_summary()[key]
    metrics = engine.selector.models["candidate"].evaluator.metrics
    assert metrics.get_summary()["auc"] == candidate.get_summary()["auc"]
    labels = TABLE["y"].to_numpy()
    candidate_losses, main_losses = (
        compute_row_losses("binary", labels, scores["prediction"].to_numpy())
        for scores in (candidate_scores, main_scores)
    )
    differences = candidate_losses - main_losses
    standard_errors = [
        part.std(ddof=1) / len(part) ** 0.5 for part in (differences, differences.reshape(8, -1).mean(1))
    ]
    assert candidate_summary["difference"] == pytest.approx(differences.mean())
    assert candidate_summary["difference_standard_error"] == pytest.approx(max(standard_errors))


@pytest.mark.parametrize("late_labels", [False, True])
def test_the_promotion_row_is_independent_of_batch_size_and_resumes(late_labels):
    engine, served = train_engine(HIGH_L2, *CANDIDATE, late_labels=late_labels)
    _, before = train_engine(HIGH_L2, late_labels=late_labels)
    candidate, after = train_engine(late_labels=late_labels)
    (promotion,) = engine.get_summary()["promotions"]
    row = promotion["row"]
    assert (promotion["champion"], promotion["replaced"]) == ("candidate", "main")
    assert row == pytest.approx(5000 + 100 * late_labels, abs=2 * late_labels)
    assert served.equals(pa.concat_tables([before[:row], after[row:]]))
    assert predict_table(engine, TABLE).equals(predict_table(candidate, TABLE))
    assert engine.version == candidate.version
    assert engine.get_predictor().get_top_features(3) == candidate.get_predictor().get_top_features(3)
    evaluated_count, warmup_count = (engine.get_summary()[key] for key in ("judged", "warmup_count"))
    losses = compute_row_losses("binary", TABLE["y"].to_numpy(), served["prediction"].to_numpy())
    assert engine.get_summary()["log_loss"] == pytest.approx(losses[warmup_count:][:evaluated_count].mean())
    assert engine.get_summary()["challengers"]["main"]["difference"] > 0

    restarted, actual = build_engine(HIGH_L2, *CANDIDATE, late_labels=late_labels), []
    for step in split_steps(TABLE, 505, late_labels):
        restarted = restart_engine(restarted)
        actual.append(process_steps(restarted, [step]))
    assert pa.concat_tables(actual).equals(served)
    assert restarted.get_summary() == engine.get_summary()


def test_a_rollback_restores_the_champion_of_its_version():
    states = {}
    engine = build_engine(HIGH_L2, *CANDIDATE, load_state=lambda command: states[command.snapshot])
    steps = split_steps(TABLE, 2000)
    process_steps(engine, steps[:1])
    states["saved"], expected = engine.get_state(), predict_table(engine, TABLE)
    process_steps(engine, steps[1:])
    engine.process_step(Step(commands=[Rollback(id=1, version=2000, snapshot="saved")]))
    assert (engine.get_summary()["champion"], engine.version) == ("main", 2000)
    assert predict_table(engine, TABLE).equals(expected)


def test_a_warm_start_keeps_the_champion_and_clears_the_promotions():
    parent, _ = train_engine(HIGH_L2, *CANDIDATE)
    child = build_engine(HIGH_L2, *CANDIDATE)
    child.warm_start(parent.get_state())
    assert predict_table(child, TABLE).equals(predict_table(parent, TABLE))
    assert (child.get_summary()["champion"], child.get_summary()["promotions"]) == ("candidate", [])


@pytest.mark.parametrize("late_labels", [False, True])
@pytest.mark.parametrize(
    ("fault", "cause"),
    [("train", "injected fault"), ("predict", "not a finite number"), ("pickle", "pickle")],
)
def test_a_failing_challenger_never_stops_the_champion(fault, cause, late_labels):
    steps = split_steps(TABLE.slice(0, 900), 300, late_labels)
    engine = build_engine(
        *FAILING_CHALLENGER, f"challengers.failing.params.fault={fault}", late_labels=late_labels
    )
    first, engine = process_steps(engine, steps[:2]), restart_engine(engine)
    assert pa.concat_tables([first, process_steps(engine, steps[2:])]).equals(
        process_steps(build_engine(late_labels=late_labels), steps)
    )
    assert cause in engine.get_summary()["challengers"]["failing"]["failure"]


@pytest.mark.parametrize("late_labels", [False, True])
def test_the_main_model_replaces_a_champion_that_fails(late_labels):
    assignments = [
        *FAILING_CHALLENGER,
        "challengers.failing.params.remaining_rows=2000",
        "challengers.failing.sampler={kind='local', c=1}",
        "challengers.failing.promote=true",
    ]
    engine = build_engine(HIGH_L2, *assignments, late_labels=late_labels)
    served = process_steps(engine, split_steps(TABLE, 2000, late_labels))
    assert [record["champion"] for record in engine.get_summary()["promotions"]] == ["failing", "main"]
    assert served[6000:].equals(train_engine(HIGH_L2, late_labels=late_labels)[1][6000:])


@pytest.mark.parametrize("kind", ["linear", "poisson", "softmax"])
def test_regression_count_and_multiclass_challengers_are_promoted(kind):
    labels = np.digitize(TABLE["a"].to_numpy(), [-1, 0, 1, 3])
    table = TABLE.set_column(4, "y", pa.array(labels))
    engine = build_engine(HIGH_L2, f"model.kind={kind}", *CANDIDATE, f"challengers.candidate.kind={kind}")
    process_steps(engine, split_steps(table, 3000))
    assert engine.get_summary()["champion"] == "candidate"


@pytest.mark.parametrize("late_labels", [False, True])
def test_a_path_refit_is_promoted_independently_of_batch_size_and_resumes(late_labels):
    assignments = [HIGH_L2, *REFIT, "challengers.refit.promote=true", "sample.size=800"]
    engine, served = train_engine(*assignments, late_labels=late_labels)
    assert engine.get_summary()["challengers"]["refit"]["failure"] is None
    assert engine.get_summary()["champion"] == "refit"
    top_feature = engine.get_predictor().get_top_features(1)[0]
    assert (top_feature["feature"], top_feature["weight"]) == ("a", pytest.approx(1, abs=0.25))
    np.testing.assert_allclose(predict_table(engine, TABLE[-50:])["prediction"], served["prediction"][-50:])

    restarted, actual = build_engine(*assignments, late_labels=late_labels), []
    for step in split_steps(TABLE, 750, late_labels):
        restarted = restart_engine(restarted)
        actual.append(process_steps(restarted, [step]))
    assert pa.concat_tables(actual).equals(served)


@pytest.mark.parametrize(
    ("assignments", "message"),
    [
        (["challengers.a.kind=linear"], "challenger a cannot run. It predicts a number"),
        (["challengers.main.kind=fm"], "name of the main model"),
        (["challengers.a.error_bars=divide"], "error bars"),
        (["challengers.a.kind=river", "challengers.a.class=river.cluster.KMeans"], "no labels"),
        (["challengers.a.kind=path", "sample.size=0"], "sample.size"),
    ],
)
def test_incomparable_challengers_raise_a_usage_error(assignments, message):
    with pytest.raises(UsageError, match=message):
        build_engine(*assignments)
