"""`replay --from` a run that joined late labels."""

import numpy as np
import pytest

import tidemill
from tests.labels.replay_support import ReplayRun, generate_impressions
from tidemill.errors import UsageError


@pytest.fixture
def parent(tmp_path):
    events, clicks, _ = generate_impressions(np.arange(2000) / 10)
    is_early = clicks.time < events.time[1000]
    events.assign(y=events.id.isin(clicks.id) * 1)[1000:].to_csv(tmp_path / "events.csv", index=False)
    clicks[~is_early].to_csv(tmp_path / "clicks.csv", index=False)
    return ReplayRun(tmp_path / "parent").replay(events[:1000], clicks[is_early]).directory


def test_the_join_settings_and_pending_events_are_inherited(parent, tmp_path):
    summary = tidemill.replay(
        tmp_path / "events.csv", labels=tmp_path / "clicks.csv", out=tmp_path / "new", start_from=parent
    )
    assert (summary["learned"], summary["model_version"], summary["labels"]["pending"]) == (1000, 1850, 600)


def test_without_label_files_nothing_is_written(parent, tmp_path):
    with pytest.raises(UsageError, match=r"600 pending events\). Give the label files with --labels"):
        tidemill.replay(tmp_path / "events.csv", out=tmp_path / "new", start_from=parent)
    assert not (tmp_path / "new").exists()


def test_the_window_off_changes_to_inline_labels(parent, tmp_path):
    settings = {"labels.window": "off"}
    for _ in range(2):  # The second call resumes.
        summary = tidemill.replay(
            tmp_path / "events.csv", out=tmp_path / "new", start_from=parent, settings=settings
        )
        assert (summary["learned"], "labels" in summary) == (1000, False)
