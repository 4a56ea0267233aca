"""Runs `tidemill path` or `components` on a data frame and reads its output files."""

import io
import json

import pandas as pd
from typer.testing import CliRunner

from tidemill.cli.app import app


def run_cli(*arguments):
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


def write_source(directory, source):
    """Return the file `source`, or write a data frame beside `directory` and return that file."""
    if not isinstance(source, pd.DataFrame):
        return source
    source.to_csv(directory.with_suffix(".csv"), index=False)
    return directory.with_suffix(".csv")


def run_components(directory, source, *assignments):
    options = (f"--set={assignment}" for assignment in assignments)
    run_cli("components", write_source(directory, source), "--out", directory, *options)
    return json.loads((directory / "summary.json").read_text())


class PathRun:
    """Fits a short path with few folds, unless `assignments` override those settings."""

    def __init__(self, directory, source, *assignments):
        source = write_source(directory, source)
        defaults = "data.label=y", "features.bits=12", "path.count=12", "path.folds=3"
        self.directory, self.source = directory, source
        options = (f"--set={assignment}" for assignment in (*defaults, *assignments))
        self.stdout = run_cli("path", source, "--out", directory, *options)
        self.summary = json.loads((directory / "summary.json").read_text())
        self.details = self.summary["path"]

    def read_table(self, name):
        return pd.read_csv(self.directory / f"{name}.csv")

    def read_path(self):
        """Return one row of coefficients per penalty, in descending order of penalty."""
        table = self.read_table("path")
        return table.pivot_table("coefficient", "lambda", "feature", fill_value=0).iloc[::-1]

    def read_coefficients(self):
        return self.read_table("coefficients").set_index("feature")["coefficient"]

    def predict(self, file=None):
        return pd.read_csv(io.StringIO(run_cli("predict", self.directory, file or self.source)))["prediction"]
