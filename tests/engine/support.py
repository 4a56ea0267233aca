"""An in-memory engine for tables, and synthetic events."""

import numpy as np
import pyarrow as pa
from scipy.special import expit

from tidemill.engine.engine import Engine
from tidemill.engine.outputs import get_prediction_columns
from tidemill.settings.loading import load_settings
from tidemill.steps import Batch, Step
from tidemill_models.features.tables import flatten_table


def flatten_columns(columns):
    return flatten_table(
        columns if isinstance(columns, pa.RecordBatch) else pa.RecordBatch.from_pydict(columns)
    )


def create_batch(table):
    return Batch(table, str, lambda record_index: {"line": record_index})


def predict_table(engine, table):
    """Return the output columns that the champion of `engine` predicts for `table`, without learning."""
    result = engine.get_predictor().predict(table)
    columns = get_prediction_columns(engine.preprocessor.label_encoder, result.predictions)
    return pa.RecordBatch.from_pydict(columns | result.extra_columns)


class EngineHarness:
    """An engine with `data.label=label`, and the output of each of its steps."""

    def __init__(self, *assignments, **options):
        self.engine = Engine(load_settings(None, ["data.label=label", *assignments]), **options)
        self.outputs = []

    def process_events(self, columns, batch_size=8192):
        table = flatten_columns(columns)
        for start in range(0, len(table), batch_size):
            batch = create_batch(table.slice(start, batch_size))
            self.outputs.append(self.engine.process_step(Step(events=batch)))
        return self

    def apply_command(self, command):
        self.engine.process_step(Step(commands=[command]))

    def get_column(self, name):
        tables = [output.predictions for output in self.outputs if output.predictions is not None]
        return np.concatenate([table[name].to_numpy(zero_copy_only=False) for table in tables])

    @property
    def predictions(self):
        return self.get_column("prediction")

    @property
    def rejected(self):
        return [record for output in self.outputs for record in output.rejected]

    def predict(self, columns):
        return predict_table(self.engine, flatten_columns(columns))["prediction"].to_numpy(
            zero_copy_only=False
        )

    def get_weights(self):
        features = self.engine.get_predictor().get_top_features(10_000)
        return {entry["feature"]: entry["weight"] for entry in features}


def train_engine(columns, *assignments, batch_size=8192):
    return EngineHarness("features.bits=18", *assignments).process_events(columns, batch_size)


def sample_bernoulli(random, log_odds):
    return (random.random(len(log_odds)) < expit(log_odds)).astype(int)


def compute_log_loss(labels, predictions):
    return -np.log(np.maximum(np.where(labels, predictions, 1 - predictions), 1e-7)).mean()


def generate_clicks(row_count, seed=0):
    """Return numeric, categorical, timestamp, text and list columns. 10% of `price` is null."""
    random = np.random.default_rng(seed)
    price, site = (
        random.lognormal(2, 1, row_count).round(2),
        random.choice(["north", "south", "west"], row_count),
    )
    hour, is_cheap = random.integers(0, 24, row_count), random.random(row_count) < 0.3
    return {
        "price": pa.array(price, mask=random.random(row_count) < 0.1),
        "site": site,
        "user": [f"u{number:x}" for number in random.integers(0, 500, row_count)],
        "at": [f"2024-03-{1 + row % 28:02}T{hour[row]:02}:00:00Z" for row in range(row_count)],
        "query": np.where(is_cheap, "where are the cheap red shoes", "where are the best red hats"),
        "tags": [["a", "b", "c"][: row % 4] for row in range(row_count)],
        "label": sample_bernoulli(random, 1 - np.log(price) + 1.5 * (site == "west") + is_cheap - (hour < 6)),
    }
