"""Fitting a CSV file with `tidemill path`, and with R's glmnet (Debian: r-cran-glmnet, r-cran-data.table)."""

import io
import shutil

import numpy as np
import pandas as pd

from benchmarks.common import TIDEMILL, measure_command, read_summary

_GLMNET_SCRIPT = """
suppressMessages({library(glmnet); library(data.table)})
paths <- commandArgs(TRUE)
setDTthreads(0)
table <- fread(paths[1], stringsAsFactors = TRUE)
y <- table$label
table[, label := NULL]
encode <- function(column) if (is.factor(column)) t(fac2sparse(column)) else Matrix(column, sparse = TRUE)
x <- if (any(sapply(table, is.factor))) do.call(cbind, lapply(table, encode)) else as.matrix(table)
seconds <- system.time(fit <- glmnet(x, y, ARGUMENTS))[["elapsed"]]
metrics <- data.frame(lambda = fit$lambda, explained = fit$dev.ratio, passes = fit$npasses, seconds = seconds)
fwrite(if (is.matrix(x)) cbind(metrics, t(as.matrix(coef(fit)))) else metrics, paths[2])
"""


def fit_glmnet(path, work_directory, arguments):
    """Return the `Measurement`, the last fit's metrics and, for dense data, the coefficients per penalty."""
    script_path, result_path = work_directory / "glmnet.R", work_directory / "glmnet.csv"
    script_path.write_text(_GLMNET_SCRIPT.replace("ARGUMENTS", arguments))
    measurement = measure_command(["Rscript", script_path, path, result_path])
    table = pd.read_csv(result_path, index_col="lambda")
    metrics = table.iloc[-1, :3].to_dict()
    return measurement, metrics, table.iloc[:, 3:].rename(columns={"(Intercept)": "(intercept)"})


def fit_tidemill(path, run_directory, *assignments, **popen_options):
    """Delete `run_directory` and fit `path` into it. Return the `Measurement` and the run's summary."""
    shutil.rmtree(run_directory, ignore_errors=True)
    arguments = [argument for assignment in assignments for argument in ("--set", assignment)]
    command = [*TIDEMILL, "path", path, "--label", "label", "--out", run_directory, *arguments]
    return measure_command(command, **popen_options), read_summary(run_directory)


def read_coefficients(run_directory):
    """Return `path.csv` with a row for each penalty, in descending order."""
    table = pd.read_csv(run_directory / "path.csv")
    return table.pivot_table("coefficient", "lambda", "feature", fill_value=0).iloc[::-1]


def predict_file(run_directory, path):
    output = measure_command([*TIDEMILL, "predict", run_directory, path], stderr=None).output
    return pd.read_csv(io.StringIO(output))["prediction"].to_numpy()


def compute_deviance(targets, predictions):
    """Return the mean binomial deviance, or its expected value if `targets` are true probabilities."""
    return float(-2 * np.mean(targets * np.log(predictions) + (1 - targets) * np.log1p(-predictions)))
