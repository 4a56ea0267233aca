"""What `tidemill path` does after a crash, during a long fit and past its limits."""

import logging
import os
import shutil

import pytest

from tests.paths.commands import PathRun
from tests.paths.frames import generate_frequencies, generate_visits
from tidemill.errors import UsageError
from tidemill.runtime import batch


def test_a_crash_around_any_write_restarts_to_the_same_files(tmp_path, monkeypatch):
    images, replace_file = [], os.replace

    def copy_and_replace(source, target):
        """A copy of the directory is what a killed process would leave, with no handler run."""
        images.append(shutil.copytree(tmp_path / "out", tmp_path / f"crash-{len(images)}"))
        replace_file(source, target)

    with monkeypatch.context() as patch:
        patch.setattr(os, "replace", copy_and_replace)
        expected = PathRun(tmp_path / "out", generate_visits(200), "path.folds=0")
    assert len(images) >= 6
    for image in images:
        assert PathRun(image, expected.source, "path.folds=0").details == expected.details
        for name in ("path.csv", "penalties.csv", "coefficients.csv"):
            assert (image / name).read_bytes() == (expected.directory / name).read_bytes()


def test_each_stage_of_a_fit_logs_its_progress(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(batch, "_PROGRESS_INTERVAL_SECONDS", 0)
    with caplog.at_level(logging.INFO, "tidemill"):
        PathRun(tmp_path / "out", generate_visits(), "path.bootstrap=2", "path.resamples=2")
    expected = {"Fitted 5 of 12 penalties.", "Fitted 3 of 3 folds.", "Fitted 1 of 2 little bootstraps."}
    assert expected <= set(caplog.messages)


def test_rows_too_wide_for_the_memory_limit_are_refused(tmp_path):
    with pytest.raises(UsageError, match=r"of the 100 rows fit in path\.max_cells=1000"):
        PathRun(tmp_path / "out", generate_frequencies(100, 200), "path.max_cells=1000")


@pytest.mark.parametrize(
    ("assignments", "message"),
    [
        (["path.terms=subsets"], "set model.kind=linear"),
        (["model.kind=svm", "path.choose=bic"], "no likelihood"),
        (["path.choose=aic", "path.alpha=0"], "path.alpha above 0"),
        (["path.bootstrap=2", "path.parts=2"], "cannot be combined"),
        (["path.bootstrap=2", "path.terms=additive"], "linear or groups"),
        (["path.combine=consensus", "path.parts=2", "path.terms=interactions"], "linear or groups"),
        (["path.combine=consensus"], "needs path.parts"),
        (["path.terms=subsets", "path.lambdas=1"], "no path.lambdas"),
    ],
)
def test_incompatible_settings_are_refused_before_any_output(tmp_path, assignments, message):
    with pytest.raises(UsageError, match=message):
        PathRun(tmp_path / "out", generate_visits(50), *assignments)
    assert not (tmp_path / "out").exists()
