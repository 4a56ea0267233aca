"""The other learners: lasso feature selection, confidence intervals, softmax on digits, and `fm` on ratings.

`--data` may contain `textbook/digits_{train,test}.csv.gz`. MovieLens 100k may not be redistributed, so put
its `ml-100k.inter` (tab-separated user, item, rating and time, with a header) in the `--work` directory.
"""

import io
import json
import subprocess
import time

import numpy as np
import polars as pl
from scipy.special import expit

import tidemill
from benchmarks.common import TIDEMILL, measure_replay, print_table

TRUE_SLOPES = [1, -1, 0.7, -0.7, 0.5]


def _write_logistic_stream(path, row_count, column_count, seed):
    """Write a simulated stream to `path`, and return its true probabilities."""
    random = np.random.default_rng(seed)
    inputs = random.standard_normal((row_count, column_count), np.float32)
    probabilities = expit(inputs[:, : len(TRUE_SLOPES)] @ TRUE_SLOPES - 0.5)
    frame = pl.from_numpy(inputs, [f"x{index}" for index in range(column_count)])
    frame.with_columns(label=random.random(row_count) < probabilities).write_parquet(path)
    return probabilities


def _measure_lasso_selection(row_count, path, run_directory):
    _write_logistic_stream(path, row_count, 1000, seed=row_count)
    measure_replay([path], run_directory, "--set=model.l1=auto")
    output = subprocess.check_output([*TIDEMILL, "inspect", run_directory, "--json", "--top", "1000"])
    selected_columns = {feature["column"] for feature in json.loads(output)["features"]}
    true_columns = {f"x{index}" for index in range(len(TRUE_SLOPES))}
    return {
        "rows": row_count,
        "true features selected, of 5": len(selected_columns & true_columns),
        "noise features selected, of 995": len(selected_columns - true_columns),
    }


def _measure_coverage(method, row_count, repeat_count, path, run_directory):
    coverages = []
    for seed in range(repeat_count):
        probabilities = _write_logistic_stream(path, row_count, 10, seed)
        measure_replay([path], run_directory, f"--set=model.error_bars={method}", f"--set=engine.seed={seed}")
        lower, upper = pl.read_parquet(run_directory / "predictions", columns=["lower", "upper"]).to_numpy().T
        coverages.append(((lower <= probabilities) & (probabilities <= upper))[row_count // 2 :].mean())
    return {"method": method, "rows": row_count, "% coverage in the second half": 100 * np.mean(coverages)}


def _measure_digits_error(data_directory, run_directory):
    train_path, test_path = (data_directory / f"digits_{split}.csv.gz" for split in ("train", "test"))
    measure_replay([train_path], run_directory, "--set=model.kind=softmax", label="digit")
    output = subprocess.check_output([*TIDEMILL, "predict", run_directory, test_path])
    predictions = pl.read_csv(io.BytesIO(output))["prediction"]
    return {"% test error": 100 * (predictions != pl.read_csv(test_path)["digit"]).mean()}


def _compare_recommenders(path):
    """Both models predict and learn in memory, in time order."""
    from river import optim, reco

    frame = pl.read_csv(path, separator="\t", new_columns=["user", "item", "rating", "time"])
    frame = frame.sort("time", maintain_order=True)
    pairs, ratings = frame.select("user", "item"), frame["rating"].to_numpy()

    def predict_with_river():
        model = reco.BiasedMF(10, bias_optimizer=optim.SGD(0.025), latent_optimizer=optim.SGD(0.05), seed=0)
        for (user, item), rating in zip(pairs.iter_rows(), ratings.tolist(), strict=True):
            yield model.predict_one(user, item)
            model.learn_one(user, item, rating)

    def predict_with_tidemill():
        return tidemill.Regressor(kind="fm", categorical=["user", "item"]).progressive(pairs, ratings)

    predict_with_tidemill()  # Loads the kernels.
    models = {"River BiasedMF": lambda: list(predict_with_river()), "tidemill fm": predict_with_tidemill}
    for name, predict_ratings in models.items():
        start_time = time.perf_counter()
        predictions = predict_ratings()
        rate = len(ratings) / (time.perf_counter() - start_time)
        yield {"model": name, "RMSE": np.sqrt(np.mean((ratings - predictions) ** 2)), "ratings/s": rate}


def run_benchmark(options):
    path, run_directory = options.work_directory / "simulated.parquet", options.work_directory / "models"
    results = [_measure_lasso_selection(row_count, path, run_directory) for row_count in (10_000, 50_000)]
    print_table("The online lasso", results)
    repeat_count, methods = max(2, int(10 * options.scale)), ("bootstrap", "divide")
    results = [_measure_coverage(method, 20_000, repeat_count, path, run_directory) for method in methods]
    print_table("95% confidence intervals", results)
    if options.data_directory:
        result = _measure_digits_error(options.data_directory / "textbook", run_directory)
        print_table("Softmax on digits, one pass", [result])
    if (ratings_path := options.work_directory / "ml-100k.inter").exists():
        print_table("MovieLens 100k, progressive", list(_compare_recommenders(ratings_path)))
