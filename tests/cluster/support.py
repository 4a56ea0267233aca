"""Synthetic data, and shards that are merged in this process."""

import numpy as np
import orjson
import pyarrow as pa

from tidemill.cluster.aggregation import MergedEngine, ShardEngine
from tidemill.settings.loading import load_settings
from tidemill.steps import Batch, Step
from tidemill_models.features.tables import flatten_table


def make_settings(*assignments):
    return load_settings(None, ["data.label=label", "features.bits=16", *assignments], {})


def generate_clicks(row_count, seed=0):
    """Return rows with known log-odds: two numeric columns, and categories of low and high cardinality."""
    random, effects = np.random.default_rng(seed), np.random.default_rng(7).normal(0, 0.7, 2000)
    x, price = random.normal(size=row_count), random.normal(500, 40, row_count).round(2)
    site, user = random.integers(0, 10, row_count), (2000 ** random.random(row_count)).astype(int)
    margins = -1 + x + (price - 500) / 80 + effects[site] + effects[user]
    return pa.table(
        {
            "id": np.arange(row_count),
            "x": x.round(4),
            "price": price,
            "site": [f"s{index}" for index in site],
            "user": [f"u{index}" for index in user],
            "label": (margins + random.logistic(size=row_count) > 0).astype(int),
        }
    )


def write_json_lines(path, table):
    path.write_bytes(b"".join(orjson.dumps(row) + b"\n" for row in table.to_pylist()))
    return path


def to_record_batch(table):
    return flatten_table(table.combine_chunks().to_batches()[0])


def process_table(engine, table):
    return engine.process_step(Step(events=Batch(to_record_batch(table), str, lambda index: {"line": index})))


def predict_table(engine, table):
    return engine.get_predictor().predict(to_record_batch(table)).predictions


def compute_log_loss(engine, table):
    predictions = predict_table(engine, table)
    return -np.log(np.where(table["label"].to_numpy(), predictions, 1 - predictions)).mean()


class LocalShards:
    """`shard_count` shard engines and their merged engine, without Ray."""

    def __init__(self, shard_count, settings, load_state=None):
        self.merged = MergedEngine(settings, load_state=load_state)
        self.engines = [ShardEngine(settings) for _ in range(shard_count)]
        for engine in self.engines:
            engine.start_tracking(is_synchronized=True)

    def compute_update(self, commands=()):
        self.merged.aggregate_statistics([e.get_shard_statistics(with_sample=True) for e in self.engines])
        self.deltas = [engine.get_delta() for engine in self.engines]
        return self.merged.merge_deltas(self.deltas, commands)

    def merge_models(self):
        update = self.compute_update()
        for engine in self.engines:
            engine.apply_update(update)
            engine.tracker.record_update(update["weights"])

    def train_rounds(self, table, rows_per_shard=1000):
        """Give each shard `rows_per_shard` rows of `table` per round, and return the merged engine."""
        for start in range(0, len(table), rows_per_shard * len(self.engines)):
            for index, engine in enumerate(self.engines):
                if len(chunk := table.slice(start + index * rows_per_shard, rows_per_shard)):
                    process_table(engine, chunk)
            self.merge_models()
        return self.merged
