"""Synthetic event streams with known coefficients, and in-memory engines."""

import numpy as np
import pyarrow as pa

from tests.engine.support import create_batch
from tidemill.engine.engine import Engine
from tidemill.settings.loading import load_settings
from tidemill.steps import Step

TREE = ["kind=river", "class=river.tree.HoeffdingTreeClassifier", "params={grace_period=50, delta=0.01}"]
NETWORK = [
    "kind=sklearn",
    "class=sklearn.neural_network.MLPClassifier",
    "params={hidden_layer_sizes=[16], learning_rate_init=0.03}",
    "inputs=16",
]
BASE_RATE = ["kind=river", "class=tests.challengers.estimators.BaseRateClassifier"]
FAILING = ["kind=river", "class=tests.challengers.estimators.FailingClassifier"]
HIGH_L2 = "model.l2=10"
"""Makes the main model underfit, so that a challenger can be promoted."""
LATE_LABELS = [
    "data.id=id",
    "data.time=time",
    "labels.window=100s",
    "labels.default=0",
    "labels.early_learning=false",
]


def add_prefix(prefix, assignments):
    return [f"{prefix}.{assignment}" for assignment in assignments]


def build_settings(*assignments, label="y"):
    return load_settings(None, ["features.bits=12", *assignments], {"data.label": label})


def build_engine(*assignments, label="y", late_labels=False, **options):
    return Engine(build_settings(*assignments, *LATE_LABELS * late_labels, label=label), **options)


def generate_events(row_count, seed=0, intercept=-3.0, interaction=3.0):
    """`a` has a main effect. The sign of the effect of `b` depends on `site`, so it is not additive."""
    random = np.random.default_rng(seed)
    a, b, noise = random.normal(size=(3, row_count)).round(3)
    site = random.choice(["north", "south"], row_count, p=[0.6, 0.4])
    margins = intercept + a + interaction * ((b > 0) == (site == "north"))
    y = (random.random(row_count) < 1 / (1 + np.exp(-margins))).astype(np.int64)
    return pa.RecordBatch.from_pydict({"a": a, "b": b, "noise": noise, "site": site, "y": y})


def split_steps(table, batch_size, late_labels=False):
    """With `late_labels`, events are 1 s apart, and each positive has a label record in the same step."""
    starts = range(0, len(table), batch_size)
    if not late_labels:
        return [Step(create_batch(table.slice(start, batch_size))) for start in starts]
    indices = np.arange(len(table))
    table = table.append_column("id", pa.array(indices)).append_column("time", pa.array(1.7e9 + indices))
    return [
        Step(
            create_batch(chunk.drop_columns("y")),
            create_batch(chunk.select(["id", "time", "y"]).filter(chunk["y"].to_numpy() == 1)),
            labels_drained=True,
        )
        for chunk in (table.slice(start, batch_size) for start in starts)
    ]


def process_steps(engine, steps):
    """Return the predictions of all `steps` as one table."""
    batches = [engine.process_step(step).predictions for step in steps]
    return pa.Table.from_batches([batch for batch in batches if batch is not None])
