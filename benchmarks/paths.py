"""Paths: agreement with R's glmnet and relative speed, additive selection, and interaction recovery."""

import time
from itertools import combinations

import numpy as np
import pandas as pd
import pyarrow as pa

from benchmarks.common import print_table
from benchmarks.path_fits import fit_glmnet, fit_tidemill, predict_file, read_coefficients
from tidemill.paths.dataset import Dataset
from tidemill.paths.fitting import fit_table
from tidemill.paths.report import classify_columns, list_interactions
from tidemill.settings import Settings
from tidemill_models.features.tables import flatten_table
from tidemill_models.paths.path import PathOptions, Problem, fit_path

FLIGHT_COLUMNS = "weekday carrier flight tailnum origin dest sched_dep_time distance precip".split()  # noqa: SIM905


def _write_csv(frame, path):
    frame.to_csv(path, index=False)
    return path


def _load_spam(data_directory):
    """Return the textbook's training and test sets."""
    spam = pd.read_csv(data_directory / "textbook/spam.csv.gz").rename(columns={"spam": "label"})
    return [spam[spam.test == is_test].drop(columns="test") for is_test in (0, 1)]


def _load_prostate(data_directory):
    prostate = pd.read_csv(data_directory / "textbook/prostate.csv.gz")
    return prostate[prostate.train == "T"].drop(columns=["id", "train"]).rename(columns={"lpsa": "label"})


def _measure_agreement(options):
    problems = (
        ("prostate", _load_prostate(options.data_directory), "gaussian", "linear"),
        ("spam", _load_spam(options.data_directory)[0], "binomial", "logistic"),
    )
    results, work_directory, run_directory = [], options.work_directory, options.work_directory / "path"
    for name, frame, family, kind in problems:
        path = _write_csv(frame, work_directory / f"{name}.csv")
        for alpha in (1, 0.5, 0):
            arguments = f"family = '{family}', alpha = {alpha}, thresh = 1e-16, maxit = 1e8"
            grid = fit_glmnet(path, work_directory, arguments)[2].index.tolist()
            # On its default grid glmnet reports the null model first, which is not the ridge fit there.
            expected = fit_glmnet(path, work_directory, f"{arguments}, lambda = c({str(grid)[1:-1]})")[2]
            assignments = f"model.kind={kind}", f"path.alpha={alpha}", f"path.lambdas={grid}", "path.folds=0"
            fit_tidemill(path, run_directory, *assignments)
            actual = read_coefficients(run_directory).reindex(columns=expected.columns, fill_value=0)
            error = np.abs(actual.to_numpy() - expected.to_numpy()).max()
            results.append(
                {"data": name, "alpha": alpha, "penalties": len(grid), "maximum difference": error}
            )
    print_table("Coefficients compared with glmnet's, over whole paths, on the input's scale", results)


def _measure_subsets(options):
    prostate, run_directory = _load_prostate(options.data_directory), options.work_directory / "path"
    path = _write_csv(prostate, options.work_directory / "prostate.csv")
    fit_tidemill(path, run_directory, "model.kind=linear", "path.terms=subsets")
    models, results = pd.read_csv(run_directory / "path.csv").query("feature != '(intercept)'"), []
    for size, names in models.groupby("size").feature:
        expected = min(
            map(list, combinations(prostate.columns.drop("label"), size)),
            key=lambda columns: np.linalg.lstsq(prostate[columns].assign(one=1), prostate.label)[1][0],
        )
        results.append({"size": size, "subset": " ".join(names), "equal": set(names) == set(expected)})
    print_table("Best subsets of prostate's training rows, compared with exhaustive search", results)


def _measure_one_hot_flights(options):
    frame = pd.read_csv(options.data_directory / "streams/flights.csv.gz")[["label", *FLIGHT_COLUMNS]]
    frame = frame.fillna(0).head(max(int(len(frame) * options.scale), 20_000))
    csv_path = _write_csv(frame, options.work_directory / "one-hot-flights.csv")
    table = flatten_table(pa.Table.from_pandas(frame[FLIGHT_COLUMNS]).combine_chunks().to_batches()[0])
    dataset = Dataset.from_table(table, frame.label.to_numpy(float), np.ones(len(frame)), Settings())
    inputs, response = dataset.build_inputs(Settings())[0], dataset.response
    warmup_options = PathOptions(count=2, smallest_ratio=0.5)
    fit_path(Problem.from_inputs(inputs, response.weights, warmup_options), response)
    start_time = time.perf_counter()
    fit = fit_path(Problem.from_inputs(inputs, response.weights, PathOptions()), response)
    fit_seconds = time.perf_counter() - start_time
    measurement = fit_tidemill(csv_path, options.work_directory / "path", "path.folds=0")[0]
    baseline, metrics, coefficients = fit_glmnet(csv_path, options.work_directory, "family = 'binomial'")
    explained = 1 - fit.deviances[-1] / fit.null_deviance
    rows = (
        ("tidemill", len(fit.penalties), fit.sweep_count, explained, fit_seconds, measurement.seconds),
        (
            "glmnet",
            len(coefficients),
            metrics["passes"],
            metrics["explained"],
            metrics["seconds"],
            baseline.seconds,
        ),
    )
    columns = "program", "penalties", "passes", "deviance explained", "matrix to path, s", "file to path, s"
    title = "A logistic path on one-hot flights, {:,} x {:,}".format(*inputs.matrix.shape)
    print_table(title, [dict(zip(columns, row, strict=True)) for row in rows])


def _measure_additive_spam(options):
    train_frame, test_frame = _load_spam(options.data_directory)
    train_path = _write_csv(train_frame, options.work_directory / "spam.csv")
    test_path = _write_csv(test_frame, options.work_directory / "spam-test.csv")
    results, run_directory = [], options.work_directory / "path"
    for terms in ("linear", "additive"):
        columns = fit_tidemill(train_path, run_directory, f"path.terms={terms}")[1]["path"]["columns"]
        error = np.mean((predict_file(run_directory, test_path) > 0.5) != test_frame.label)
        column_counts = {term_type: len(names) for term_type, names in columns.items()}
        results.append({"terms": terms, "test error": f"{error:.2%}", **column_counts})
    print_table("Spam, the textbook's split, default settings", results)


def _fit_columns(columns, labels, kind, **path_settings):
    settings = Settings.model_validate({"model": {"kind": kind}, "path": path_settings})
    return fit_table(pa.record_batch(columns), labels.astype(float), np.ones(len(labels)), settings)


def _sample_labels(random, signal, kind):
    if kind == "linear":
        return signal + random.normal(size=len(signal))
    return signal > random.logistic(size=len(signal))


def _get_seeds(scale):
    return range(max(1, round(5 * scale)))


def _measure_additive_selection(options):
    true_types = ["linear"] * 6 + ["curved"] * 4 + ["zero"] * 20
    results = []
    for kind, row_count in (("linear", 500), ("logistic", 3000)):
        accuracies = []
        for seed in _get_seeds(options.scale):
            random = np.random.default_rng(seed)
            x = random.uniform(-1, 1, (len(true_types), row_count))
            curves = np.sin(3 * x[6]) + 2 * x[7] ** 2 + 2 * np.abs(x[8]) + np.cos(5 * x[9]) - 1.5
            labels = _sample_labels(random, [1, -1, 0.8, -0.8, 1.5, -0.6] @ x[:6] + curves, kind)
            columns = {str(index): values for index, values in enumerate(x)}
            columns_by_type = classify_columns(_fit_columns(columns, labels, kind, terms="additive"))
            matches = [str(index) in columns_by_type.get(name, ()) for index, name in enumerate(true_types)]
            accuracies.append(np.mean(matches))
        metrics = {
            "mean accuracy": f"{np.mean(accuracies):.1%}",
            "minimum accuracy": f"{min(accuracies):.1%}",
        }
        results.append({"model": kind, "rows": row_count, "trials": len(accuracies), **metrics})
    print_table(
        "Additive selection among 6 linear, 4 nonlinear and 20 noise inputs, default settings", results
    )


def _measure_interaction_recovery(options):
    results = []
    for kind, row_count in (("linear", 800), ("logistic", 2000)):
        seeds, success_count = _get_seeds(options.scale), 0
        for seed in seeds:
            random = np.random.default_rng(seed)
            codes, permutation = random.integers(0, 3, (500, row_count)), random.permutation(500)
            true_pairs = permutation[:6].reshape(3, 2)
            signal = sum(1.2 * (codes[left] == codes[right]) - 0.4 for left, right in true_pairs)
            signal += 0.4 * (codes[permutation[4:9]] - 1).sum(axis=0)
            columns = {f"f{index}": np.array(list("abc"))[values] for index, values in enumerate(codes)}
            labels = _sample_labels(random, signal, kind)
            fit = _fit_columns(columns, labels, kind, terms="interactions", folds=0, max_interactions=5)
            top_pairs = {frozenset(interaction["pair"]) for interaction in list_interactions(fit)[:3]}
            success_count += top_pairs == {frozenset(f"f{index}" for index in pair) for pair in true_pairs}
        results.append(
            {"model": kind, "rows": row_count, "trials": len(seeds), "top 3 correct": success_count}
        )
    print_table("Three true interactions among 500 three-level factors (124,750 pairs)", results)


def run_benchmark(options):
    if options.data_directory:
        _measure_subsets(options)
        _measure_agreement(options)
        _measure_one_hot_flights(options)
        _measure_additive_spam(options)
    _measure_additive_selection(options)
    _measure_interaction_recovery(options)
