"""The samplers' acceptance rates, and their effect on loss, bias and variance. Not timed."""

import itertools

import numpy as np
import polars as pl
import statsmodels.api as sm
from scipy.special import expit
from sklearn.linear_model import LogisticRegression

from benchmarks.accuracy import compute_log_loss
from benchmarks.common import measure_replay, print_table
from tidemill_models.randomness import draw_uniforms
from tidemill_models.sampling.acceptance import Sampler, compute_acceptances

IMBALANCED_ROW_COUNT = 3_000_000
VARIANCE_ROW_COUNT = 1_000_000
VARIANCE_REPEAT_COUNT = 30


def _evaluate_sampler(sampler, pilots, labels, base_rate):
    """Return each row's acceptance probability, offset and weight."""
    return compute_acceptances(sampler.to_record(), pilots, labels, np.full(len(labels), base_rate))


def estimate_oatmeal_coefficients():
    """Fit Fithian and Hastie's oatmeal example on the whole population, without the true interaction."""
    history, oatmeal, labels = np.array(list(itertools.product((0.0, 1.0), repeat=3))).T.copy()
    probabilities = expit(np.array([[-5, -10], [-4, -1]])[history.astype(int), oatmeal.astype(int)])
    mass = np.where(history, 0.1, 0.9) * 0.5 * np.where(labels, probabilities, 1 - probabilities)
    design, base_rate = np.column_stack([np.ones(8), history, oatmeal]), mass @ labels

    def fit_coefficients(weights, offsets=None):
        model = sm.GLM(labels, design, sm.families.Binomial(), offsets, var_weights=1000 * mass * weights)
        return model.fit(tol=1e-12).params

    def fit_with_offsets(kind, pilots):
        acceptances, offsets, weights = _evaluate_sampler(Sampler(kind), pilots, labels, base_rate)
        return fit_coefficients(acceptances * weights, offsets)[2]

    full_coefficients = fit_coefficients(1.0)
    acceptances = _evaluate_sampler(Sampler("local"), probabilities, labels, base_rate)[0]
    return {
        "full data": full_coefficients[2],
        "1:1 case-control": fit_with_offsets("case-control", probabilities),
        "local, best linear pilot": fit_with_offsets("local", expit(design @ full_coefficients)),
        "local with offsets, true pilot": fit_with_offsets("local", probabilities),
        "local with weights 1/a, true pilot": fit_coefficients(acceptances * (1 / acceptances))[2],
    }


def _fit_slopes(inputs, labels, weights=None):
    # The small L2 penalty keeps the fit finite when a small uniform sample is linearly separable.
    return LogisticRegression(C=100, solver="newton-cholesky").fit(inputs, labels, weights).coef_[0]


def compute_variance_ratios(row_count, repeat_count, column_count=50, c_values=(0.5, 1, 2, 5)):
    """Return the slopes' squared errors relative to the full fit's, with the true model as the pilot."""
    true_slopes = (np.arange(column_count) < column_count // 2).astype(float)
    full_error, errors, fractions = 0.0, np.zeros((len(c_values), 3)), np.zeros(len(c_values))
    for seed in range(repeat_count):
        random = np.random.default_rng(seed)
        labels = (random.random(row_count) < 0.1).astype(float)
        inputs = random.normal(size=(row_count, column_count)) + labels[:, None] * true_slopes
        pilots = expit(inputs @ true_slopes - true_slopes.sum() / 2 - np.log(9))
        uniforms = draw_uniforms(seed, np.arange(row_count))
        full_error += np.sum((_fit_slopes(inputs, labels) - true_slopes) ** 2)
        for c_index, c in enumerate(c_values):
            acceptances, _, weights = _evaluate_sampler(Sampler("local", c), pilots, labels, 0.1)
            local_mask = uniforms < acceptances
            case_control = _evaluate_sampler(Sampler("case-control"), pilots, labels, 0.1)[0]
            fractions[c_index] += local_mask.mean() / repeat_count
            # With the pilot's negated log-odds as the offset, the fit is the pilot's slopes plus these.
            corrections = _fit_slopes(inputs[local_mask], labels[local_mask], weights[local_mask])
            errors[c_index, 0] += np.sum(corrections**2)
            for sampler_index, relative_rates in enumerate((case_control / case_control.mean(), 1), 1):
                sampled_mask = uniforms < relative_rates * local_mask.mean()
                slopes = _fit_slopes(inputs[sampled_mask], labels[sampled_mask])
                errors[c_index, sampler_index] += np.sum((slopes - true_slopes) ** 2)
    sampler_names = ("local", "case-control", "uniform")
    return [
        {"c": c, "% sampled": 100 * fraction, **dict(zip(sampler_names, ratios, strict=True))}
        for c, fraction, ratios in zip(c_values, fractions, errors / full_error, strict=True)
    ]


def generate_rare_events(row_count, seed=0):
    """Return a frame of ten numeric and two categorical columns, with about 0.1% positive labels."""
    random = np.random.default_rng(seed)
    numbers, codes = random.normal(size=(10, row_count)), random.integers(0, [[20], [200]], (2, row_count))
    margins = np.linspace(-0.8, 0.8, 10) @ numbers + random.normal(0, 0.5, 200)[codes].sum(axis=0)
    probabilities = expit(margins - np.log(np.exp(margins).mean() / 0.00102))
    columns = {f"x{index}": column.round(4) for index, column in enumerate(numbers)}
    columns |= {f"k{index}": "k" + pl.Series(column).cast(str) for index, column in enumerate(codes)}
    return pl.DataFrame(columns | {"label": (random.random(row_count) < probabilities).astype(int)})


def _compare_online_samplers(name, path, labels, run_directory):
    midpoint, results = len(labels) // 2, []
    for kind in ("none", "local", "case-control"):
        summary = measure_replay([path], run_directory, f"--set=sampler.kind={kind}")[1]
        predictions = pl.read_parquet(run_directory / "predictions")["prediction"].to_numpy()[midpoint:]
        loss = compute_log_loss(labels[midpoint:], predictions)
        results.append(
            {
                "stream": name,
                "sampler": kind,
                "% learned": 100 * summary["learned"] / len(labels),
                "second-half log loss": loss,
                "% above none": 100 * (loss / results[0]["second-half log loss"] - 1) if results else None,
                "mean prediction / label": predictions.mean() / labels[midpoint:].mean(),
            }
        )
    return results


def run_benchmark(options):
    frame = generate_rare_events(int(IMBALANCED_ROW_COUNT * options.scale))
    path, run_directory = options.work_directory / "rare.parquet", options.work_directory / "rare"
    frame.write_parquet(path)
    results = _compare_online_samplers("0.1% positives", path, frame["label"].to_numpy(), run_directory)
    if options.data_directory:
        path = options.data_directory / "streams/protein.csv.gz"
        labels = pl.read_csv(path, columns=["label"])["label"].to_numpy()
        results += _compare_online_samplers("protein", path, labels, run_directory)
    print_table("Online sampling, default settings", results)
    print_table("The oatmeal coefficient", [estimate_oatmeal_coefficients()])
    results = compute_variance_ratios(VARIANCE_ROW_COUNT, max(2, int(VARIANCE_REPEAT_COUNT * options.scale)))
    print_table("Variance relative to the full fit, at equal sample sizes", results)
