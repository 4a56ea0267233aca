"""Settings that name a Vowpal Wabbit namespace."""

import numpy as np
import pandas as pd
import pytest

import tidemill


@pytest.fixture
def replay_lines(tmp_path):
    """Replay lines whose label is an interaction of `user` and `Item`, and is given away by `leak`."""
    draws = np.random.default_rng(0).integers(2, size=(3000, 2)).tolist()

    def replay(name, settings, *, has_leak):
        lines = [
            f"{2 * (a ^ b) - 1} |user u{a} |Item i{b} |users x" + (f" |leak l{a ^ b}" if has_leak else "")
            for a, b in draws
        ]
        (path := tmp_path / f"{name}.vw").write_text("\n".join(lines) + "\n")
        summary = tidemill.replay(path, out=tmp_path / name, settings={"features.bits": 14, **settings})
        return summary["log_loss"], pd.read_parquet(tmp_path / name / "predictions")["prediction"].tolist()

    return replay


def test_crossed_namespaces_learn_an_interaction(replay_lines):
    assert replay_lines("plain", {}, has_leak=False)[0] > 0.6
    assert replay_lines("crossed", {"features.crosses": [["user", "item"]]}, has_leak=False)[0] < 0.05


def test_an_ignored_namespace_is_as_if_absent(replay_lines):
    assert replay_lines("leaky", {}, has_leak=True)[0] < 0.05
    expected = replay_lines("absent", {}, has_leak=False)
    assert replay_lines("ignored", {"data.ignore": ["leak"]}, has_leak=True) == expected


def test_a_misspelled_namespace_is_reported(replay_lines, caplog):
    replay_lines("misspelled", {"features.crosses": [["user", "itme"]]}, has_leak=False)
    assert "itme" in caplog.text and "'user'" not in caplog.text
