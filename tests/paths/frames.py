"""Data frames that the tests of paths and components share."""

import numpy as np
import pandas as pd

PREFIX = "customer_account_activity_rolling_window_"
COLUMN_COUNT = 40


def generate_frequencies(row_count=1500, column_count=COLUMN_COUNT):
    """Return non-negative, mostly zero columns. The last enters late and then has the largest coefficient."""
    random = np.random.default_rng(0)
    shape = row_count, column_count
    values = (random.exponential(size=shape) * (random.random(shape) < 0.3)).round(2)
    margins = (values[:, :-1] - 0.3) @ np.resize([0.8, -0.8], column_count - 1)
    labels = (margins > random.logistic(size=row_count)).astype(int)
    values[:, -1] = 0
    values[np.flatnonzero(labels == 0)[:20], -1] = [100, *[1] * 19]
    names = [f"{PREFIX}{index}_days_total" for index in range(column_count)]
    return pd.DataFrame(values, columns=names).assign(y=labels)


def generate_visits(count=600, seed=0):
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame({name: rng.normal(size=count).round(3) for name in ("x", "noise")})
    frame["site"], frame["control"] = (rng.choice(list(levels), count) for levels in ("nsw", "abc"))
    frame["y"] = (2 * frame.x + 2 * (frame.site == "w") - 1 > rng.logistic(size=count)).astype(int)
    return frame


def generate_survey(row_count, column_count, related_count, seed=0):
    """Return three-level columns. The first `related_count` copy one hidden answer half of the time."""
    random = np.random.default_rng(seed)
    codes = random.integers(0, 3, (row_count, column_count))
    is_copied = (random.random(codes.shape) < 0.5) & (np.arange(column_count) < related_count)
    codes = np.where(is_copied, random.integers(0, 3, (row_count, 1)), codes)
    return pd.DataFrame(
        np.array(list("abc"))[codes], columns=[f"q{index:03}" for index in range(column_count)]
    )
