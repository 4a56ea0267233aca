import numpy as np
import pyarrow as pa
import pytest
from sklearn.linear_model import Lasso

from tests.cluster.support import (
    LocalShards,
    compute_log_loss,
    generate_clicks,
    make_settings,
    predict_table,
    process_table,
    to_record_batch,
)
from tidemill.cluster.aggregation import validate_mergeable
from tidemill.commands import Rollback
from tidemill.engine.engine import Engine
from tidemill.errors import UsageError
from tidemill_models.drift.incidents import IncidentDeduplicator
from tidemill_models.learners.protocol import LearnerBatch

TRAINING, HOLDOUT = generate_clicks(60_000), generate_clicks(20_000, seed=1)


def copy_slots(engine):
    return engine.selector.main.learner.table.reshape(-1, 8).copy()


def get_weight(engine, name):
    return next(
        feature_record["weight"]
        for feature_record in engine.get_predictor().get_top_features(10_000)
        if feature_record["feature"] == name
    )


@pytest.mark.parametrize(
    "model",
    [
        [],
        ["model.l1=0.0002"],
        ["model.kind=fm"],
        ["model.kind=svm"],
        ["sampler.kind=local"],
        ["model.error_bars=bootstrap", "model.replicas=2"],
    ],
    ids=lambda model: " ".join(model) or "default",
)
def test_four_shards_are_within_1_percent_of_single_process_log_loss(model):
    settings = make_settings("data.id=id", *model)
    process_table(single_engine := Engine(settings), TRAINING)
    merged = LocalShards(4, settings).train_rounds(TRAINING)
    assert compute_log_loss(merged, HOLDOUT) < 1.01 * compute_log_loss(single_engine, HOLDOUT)


def test_penalty_selection_uses_the_standard_error_of_all_shards():
    settings = make_settings("data.id=id", "model.l1=auto")
    process_table(single_engine := Engine(settings), TRAINING)
    merged = LocalShards(4, settings).train_rounds(TRAINING)
    totals = [
        engine.selector.main.learner.active_member.get_selection_state()["totals"]
        for engine in (single_engine, merged)
    ]
    single_size, merged_size = (weights**2 / squares for weights, squares, *_ in totals)
    assert merged_size == pytest.approx(single_size, rel=0.01)
    # The rule itself may cost one standard error, which here is 0.7% of the loss.
    assert compute_log_loss(merged, HOLDOUT) < 1.017 * compute_log_loss(single_engine, HOLDOUT)


@pytest.mark.parametrize("kind", ["linear", "poisson"])
def test_merged_regression_predicts_the_conditional_mean(kind):
    random = np.random.default_rng(0)
    x = random.normal(size=24_000)
    means = np.exp(1 + x / 2) if kind == "poisson" else 1000 + 5 * x
    labels = random.poisson(means) if kind == "poisson" else random.normal(means)
    table = pa.table({"x": x, "label": labels})
    merged = LocalShards(3, make_settings(f"model.kind={kind}")).train_rounds(table)
    assert np.abs(predict_table(merged, table) - means).mean() < 0.05 * means.std()


def test_merged_l1_weights_match_lasso_with_the_same_penalty():
    random = np.random.default_rng(0)
    x = random.normal(size=(80_000, 4))
    y = x @ [1, 0.5, 0.1, 0] + random.normal(size=len(x))
    table = pa.table({f"x{index}": x[:, index] for index in range(4)} | {"label": y})
    settings = make_settings("model.kind=linear", "model.l1=0.2", "features.numeric=linear")
    actual = {
        feature_record["feature"]: feature_record["weight"]
        for feature_record in LocalShards(4, settings).train_rounds(table).get_predictor().get_top_features(9)
    }
    expected = Lasso(alpha=0.2).fit(x, y).coef_
    assert actual == pytest.approx({"x0": expected[0], "x1": expected[1]}, abs=0.04)


def predict_live(engine):
    """Return the live predictions for `HOLDOUT`. Only the merged model's frozen mixture is served."""
    predictor = engine.get_predictor()
    rows = predictor.encoder.encode(
        predictor.columns.select_features(to_record_batch(HOLDOUT)), learn=False
    ).rows
    return predictor.learner.predict_and_learn(LearnerBatch.from_rows(rows)).predictions


def test_slot_is_the_precision_weighted_mean_of_the_shards_that_changed_it():
    shards = LocalShards(3, make_settings("data.features=site,user"))
    shards.train_rounds(TRAINING.slice(0, 900), 300)
    base_slots = copy_slots(shards.merged)
    for index, engine in enumerate(shards.engines):
        process_table(engine, TRAINING.slice(1000 * (index + 1), 100 * (index + 1)))
    tables = np.array([copy_slots(engine) for engine in shards.engines], float)
    changed = (tables != base_slots).any(axis=2)
    shards.merge_models()

    for delta, changed_mask in zip(shards.deltas, changed, strict=True):
        assert (
            delta.weights["members"][0]["patches"][0].slots.tolist() == np.flatnonzero(changed_mask).tolist()
        )
    expected = base_slots.astype(float)
    for slot in np.flatnonzero(changed.any(axis=0)):
        weights, variances = np.split(tables[changed[:, slot], slot], 2, axis=1)
        expected[slot] = [*np.average(weights, 0, 1 / variances), *(1 / np.mean(1 / variances, 0))]
    assert set(changed.sum(axis=0)) == {0, 1, 2, 3}
    np.testing.assert_allclose(copy_slots(shards.merged), expected, rtol=1e-4, atol=1e-6)
    for engine in shards.engines:
        np.testing.assert_array_equal(predict_live(engine), predict_live(shards.merged))


def test_column_present_in_one_shard_keeps_its_weight():
    shards, chunk = LocalShards(4, make_settings("data.id=id")), TRAINING.slice(0, 3000)
    flags = pa.array(np.where(chunk["label"].to_numpy(), "hot", "cold"))
    process_table(shards.engines[2], chunk.append_column("flag", flags))
    for index in (0, 1, 3):
        process_table(shards.engines[index], TRAINING.slice(3000 * (index + 1), 3000))
    key = next(
        entry["feature_hash"]
        for entry in shards.engines[2].preprocessor.encoder.feature_names
        if bytes(entry["text"][:4]) == b"hot\0"
    )
    before = copy_slots(shards.engines[2])[key % 2**16]
    shards.merge_models()
    np.testing.assert_allclose(copy_slots(shards.engines[0])[key % 2**16], before, rtol=1e-5)
    assert get_weight(shards.merged, "flag=hot") > 0.5


def test_weights_are_rescaled_to_the_pooled_scaler_before_averaging():
    random, shards = (
        np.random.default_rng(0),
        LocalShards(2, make_settings("model.kind=linear", "features.numeric=linear")),
    )
    chunks = [random.normal(0, 1, 20_000), random.normal(10, 3, 20_000)]
    for engine, x in zip(shards.engines, chunks, strict=True):
        process_table(engine, pa.table({"x": x, "label": random.normal(2 + 3 * x)}))
    shards.merge_models()
    column, x = shards.merged.preprocessor.encoder.columns[0], np.concatenate(chunks)
    assert (column["mean"], column["std"]) == pytest.approx((x.mean(), x.std()), rel=0.02)
    assert predict_table(shards.merged, pa.table({"x": [0.0, 5, 10]})) == pytest.approx([2, 17, 32], abs=0.7)


def test_shard_statistics_are_aggregated():
    shards = LocalShards(3, make_settings("data.id=id", "sample.size=500"))
    invalid_rows = TRAINING.slice(0, 5).set_column(5, "label", pa.array([7] * 5))
    outputs = [
        process_table(engine, TRAINING.slice(2000 * index, 2000))
        for index, engine in enumerate(shards.engines)
    ]
    process_table(shards.engines[1], invalid_rows)
    shards.merge_models()
    summary = shards.merged.get_summary()
    assert [summary[key] for key in ("events", "learned", "rejected", "model_version")] == [
        6005,
        6000,
        5,
        6000,
    ]
    predictions = np.concatenate([output.predictions["prediction"] for output in outputs])
    labels = TRAINING["label"].to_numpy()[:6000]
    assert summary["log_loss"] == pytest.approx(
        np.delete(-np.log(np.where(labels, predictions, 1 - predictions)), [0, 2000, 4000]).mean()
    )
    sampled = np.array(shards.merged.sample.export_table()["id"].to_pylist(), int)
    assert 490 <= len(sampled) <= 500 and set(sampled // 2000) == {0, 1, 2}
    assert {engine.version for engine in shards.engines} == {6000}


def test_shard_keeps_weight_changes_made_between_its_delta_and_the_update():
    shards = LocalShards(2, make_settings("data.features=user"))
    for index, engine in enumerate(shards.engines):
        process_table(engine, TRAINING.slice(500 * index, 500))
    update, engine = shards.compute_update(), shards.engines[0]
    slots_at_delta = copy_slots(engine)
    process_table(engine, TRAINING.slice(1000, 50))
    weight_changes = (copy_slots(engine) - slots_at_delta)[:, :4]
    since = {"weights": engine.tracker.get_baseline(update["weights"]), "version": 500}
    engine.apply_update(update | {"since": since})
    np.testing.assert_allclose(
        copy_slots(engine)[:, :4], copy_slots(shards.merged)[:, :4] + weight_changes, atol=1e-6
    )
    assert engine.version == 1050


def test_rollback_applies_to_every_shard_and_a_stale_shard_cannot_revert_it():
    shards = LocalShards(2, make_settings("data.id=id"), load_state=lambda _: saved_state)
    saved_state = shards.train_rounds(TRAINING.slice(0, 2000)).get_state()
    expected = predict_live(shards.merged)
    shards.train_rounds(TRAINING.slice(2000, 4000))
    update = shards.compute_update([Rollback(id=1, version=2000, snapshot="unused")])
    shards.engines[0].apply_update(update)
    np.testing.assert_array_equal(predict_live(shards.engines[0]), expected)
    for engine in shards.engines:
        engine.start_tracking(is_synchronized=False)
    shards.merge_models()
    np.testing.assert_allclose(predict_live(shards.engines[1]), expected, atol=0.02)
    assert shards.engines[1].version == 2000


@pytest.mark.parametrize(
    ("assignments", "cause"),
    [
        (["model.kind=softmax"], "softmax"),
        (["model.kind=river", "model.class=river.tree.HoeffdingTreeClassifier"], "river"),
        (["challengers.sparse.model.l1=0.1"], "challengers"),
    ],
)
def test_unmergeable_model_raises(assignments, cause):
    with pytest.raises(UsageError, match=cause):
        validate_mergeable(make_settings(*assignments))


def test_incident_reported_by_every_shard_is_deduplicated():
    def make_incident(state, feature, shard_incident_id):
        return {"id": shard_incident_id, "row": 5, "state": state, "kind": "feature", "features": [feature]}

    deduplicator = IncidentDeduplicator()
    first_incidents = deduplicator.deduplicate(
        [
            (1, make_incident("open", "x", 4)),
            (0, make_incident("open", "x", 1)),
            (1, make_incident("closed", "x", 4)),
        ],
        1,
    )
    deduplicator = IncidentDeduplicator(deduplicator.get_state())
    duplicates = deduplicator.deduplicate(
        [
            (2, make_incident("open", "x", 1)),
            (0, make_incident("closed", "x", 1)),
            (2, make_incident("closed", "x", 1)),
        ],
        2,
    )
    new_incidents = deduplicator.deduplicate(
        [(2, make_incident("open", "y", 2)), (1, make_incident("open", "x", 5))], 3
    )
    assert [(incident["id"], incident["state"]) for incident in first_incidents] == [
        (1, "open"),
        (1, "closed"),
    ]
    assert duplicates == []
    assert [(incident["id"], incident["features"]) for incident in new_incidents] == [(2, ["y"]), (3, ["x"])]
