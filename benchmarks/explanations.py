"""Compare `explain` with exact Shapley values, SHAP and CatBoost, and `effect` with known effects.

    python benchmarks/explanations.py shapley [CASE ...] [--cache-directory PATH]    # needs shap
    python benchmarks/explanations.py tables DIRECTORY [TABLE ...] [--cache-directory PATH]
    python benchmarks/explanations.py effects [--seeds 10] [--cache-directory PATH]

Times are CPU seconds. `--cache-directory` stores the fitted models and the reference values.
"""

import argparse
import logging
from functools import partial
from math import comb
from pathlib import Path

import numpy as np
from suite import read_tables
from timing import time_call

import vacua
import vacua.backends.path_sums  # loaded before any timing

EXPLAINED_ROW_COUNT = 200  # vacua's preparation is amortized over these rows
MAX_ENUMERATED_COLUMNS = 10
BATCH_ROW_COUNT = 1000  # over which the preparation of vacua and of CatBoost is amortized
TIMED_ROW_COUNT = 32  # of that batch, from which the time of vacua's other rows is extrapolated

# The row count, the column count, and whether the target is binary.
CASES = {
    "5": (500, 5, False),
    "10": (1000, 10, False),
    "10-classes": (1000, 10, True),
    "50": (10_000, 50, False),
}

MAIN_EFFECTS = [
    np.sin,
    lambda x: x**2 / 2,
    lambda x: np.tanh(2 * x),
    lambda x: x / 2,
    np.zeros_like,
    np.zeros_like,
]
EFFECT_CORRELATION = 0.7


def sample_correlated_rows(n, d, rho, seed):
    """Return `n` rows of `d` standard normal columns, with correlation `rho` between neighbors."""
    covariance = rho ** np.abs(np.subtract.outer(np.arange(d), np.arange(d)))
    return np.random.default_rng(seed).multivariate_normal(np.zeros(d), covariance, n)


def compute_target(X):
    """Return a function of ten columns of `X`, with interactions. Others have small slopes."""
    x = np.resize(X.T, (10, len(X)))
    interactions = x[0] * x[1] + np.sin(x[2] + x[3]) + np.tanh(x[4] * x[5] * x[6])
    return interactions + np.abs(x[7]) + (x[8] > 0.5) + x[9] / 2 + X[:, 10:].sum(axis=1) / 20


def load_or_fit_model(cache_directory, name, X, y):
    """Return a model of `X` and `y`, cached under `name` if there is a `cache_directory`."""
    path = cache_directory / f"{name}.vacua" if cache_directory else None
    if path and path.exists():
        return vacua.load(path)
    is_regression = y.dtype == float
    estimator = vacua.KernelLearningRegressor if is_regression else vacua.KernelLearningClassifier
    model = estimator().fit(X, y)
    if path:
        vacua.save(model, path)
    return model


def predict_output(model, rows):
    """Return the explained output of `model` at `rows`: a value, or the positive probability."""
    if hasattr(model, "predict_proba"):
        return model.predict_proba(rows)[:, 1]
    return model.predict(rows)


def compute_exact_shapley_values(predict, x, background):
    """Return the Shapley values of `predict` at row `x`, by enumerating all coalitions."""
    d = len(x)
    coalitions = (np.arange(2**d)[:, None] >> np.arange(d) & 1).astype(bool)
    payoffs = np.array([predict(np.where(mask, x, background)).mean() for mask in coalitions])
    weights = np.array([1 / (d * comb(d - 1, min(size, d - 1))) for size in coalitions.sum(axis=1)])
    values = np.empty(d)
    for j in range(d):
        without_j = np.flatnonzero(~coalitions[:, j])
        with_j = without_j + 2**j
        values[j] = weights[without_j] @ (payoffs[with_j] - payoffs[without_j])
    return values


def estimate_shapley_values(predict, x, background):
    """Return Shapley values at `x`, from a permutation and its reverse per `background` row."""
    d = len(x)
    forward_ranks = np.random.default_rng(0).random(background.shape).argsort(axis=1)
    values = np.zeros(d)
    for ranks in (forward_ranks, d - 1 - forward_ranks):
        path = np.array([predict(np.where(ranks < k, x, background)) for k in range(d + 1)])
        increments = np.diff(path, axis=0).T
        values += np.take_along_axis(increments, ranks, axis=1).mean(axis=0) / 2
    return values


def load_or_compute_reference(cache_directory, name, predict, rows, background):
    """Return the reference Shapley values of `rows`, cached like the model of this `name`."""
    path = cache_directory / f"{name}.npy" if cache_directory else None
    if path and path.exists():
        return np.load(path)
    if background.shape[1] <= MAX_ENUMERATED_COLUMNS:
        compute_values = compute_exact_shapley_values
    else:
        compute_values = estimate_shapley_values
    reference = np.array([compute_values(predict, x, background) for x in rows])
    if path:
        np.save(path, reference)
    return reference


def build_shap_explainers(predict, X):
    """Return SHAP's explainers of `predict` with the background `X`, by name.

    Each takes rows and a budget, to which its work is proportional, and returns a `TimedResult`.
    """
    import shap

    logging.getLogger("shap").setLevel(logging.ERROR)
    d = X.shape[1]

    def explain_by_permutations(rows, budget):
        permutation_count = max(round(budget**0.5 / 4), budget // len(X))
        background_size = budget // permutation_count
        background = X[np.random.default_rng(background_size).permutation(len(X))[:background_size]]
        masker = shap.maskers.Independent(background, max_samples=background_size)
        explainer = shap.PermutationExplainer(predict, masker, seed=0)
        return explainer(rows, max_evals=permutation_count * (2 * d + 1), silent=True).values

    def explain_by_sampling(rows, budget):
        explainer = shap.SamplingExplainer(predict, X)
        return explainer.shap_values(rows, nsamples=budget * d, silent=True)

    def time_kernel_explainer(rows, budget):
        coalition_count = min(2**d, round(d * budget**0.5 / 3))
        background = shap.kmeans(X, min(2 * d * budget // coalition_count, len(X)))  # not timed
        return time_call(
            lambda: shap.KernelExplainer(predict, background).shap_values(
                rows, nsamples=coalition_count, l1_reg=False, silent=True
            )
        )

    return {
        "permutation": partial(time_call, explain_by_permutations),
        "sampling": partial(time_call, explain_by_sampling),
        "kernel": time_kernel_explainer,
    }


def compute_relative_error(values, reference):
    """Return the relative RMS error of the leading rows of `values` against `reference`."""
    return np.linalg.norm(values[: len(reference)] - reference) / np.linalg.norm(reference)


def benchmark_shapley_case(name, options):
    """Print the error and time of `explain` in the case `name`, and those of SHAP's explainers."""
    n, d, is_binary = CASES[name]
    X, X_new = np.split(sample_correlated_rows(n + EXPLAINED_ROW_COUNT, d, rho=0.5, seed=0), [n])
    y = compute_target(X) + np.random.default_rng(1).normal(0, 0.3, n)
    if is_binary:
        y = y > np.quantile(y, 0.7)
    model = load_or_fit_model(options.cache_directory, name, X, y)
    predict = partial(predict_output, model)
    rows = X_new[: 8 if d <= MAX_ENUMERATED_COLUMNS else 3]
    reference = load_or_compute_reference(options.cache_directory, name, predict, rows, X)

    model.get_support()
    explanation, seconds = time_call(model.explain, X_new)
    error = compute_relative_error(explanation.values, reference)
    row_seconds = seconds / len(X_new)
    print(
        f"{name}: vacua has the error {error:.1%} in {1000 * row_seconds:.1f} ms a row", flush=True
    )
    if options.skip_shap:
        return

    for label, time_explainer in build_shap_explainers(predict, X).items():
        time_explainer(rows[:1], 16)  # SHAP compiles on its first call
        results = []
        for exponent in range(6, 15):
            peer_values, peer_seconds = time_explainer(rows, 2**exponent)
            peer_error = compute_relative_error(peer_values, reference)
            time_ratio = peer_seconds / len(rows) / row_seconds
            results.append(f"{peer_error:.1%} in {time_ratio:.1f}")
            if peer_error <= error or time_ratio > options.max_time_ratio:
                break
        print(f"  {label}: {', '.join(results[-3:])} times as long", flush=True)


def time_catboost_row(table):
    """Return the seconds a row of CatBoost's SHAP values, in a batch of rows of `table`."""
    import catboost
    from peers import prepare_for_catboost

    table, options = prepare_for_catboost(table)
    estimator = (
        catboost.CatBoostClassifier if table.is_classification else catboost.CatBoostRegressor
    )
    model = estimator(**options).fit(table.X, table.y)
    rows = table.X_test.iloc[np.arange(BATCH_ROW_COUNT) % len(table.X_test)]
    pool = catboost.Pool(rows, cat_features=options["cat_features"])
    _, seconds = time_call(lambda: model.get_feature_importance(pool, type="ShapValues"))
    return seconds / BATCH_ROW_COUNT


def time_vacua_row(model, X):
    """Return the seconds a row of `explain` in a batch, with its preparation, for rows like `X`."""
    model.get_support()
    _, preparation_seconds = time_call(model.explain, X[:1])
    _, seconds = time_call(model.explain, X[:TIMED_ROW_COUNT])
    return seconds / TIMED_ROW_COUNT + preparation_seconds / BATCH_ROW_COUNT


def benchmark_tables(options):
    """Print the time of `explain` on each table's full and compressed model, over CatBoost's."""
    directory, *names = options.cases
    for table in read_tables(Path(directory), names):
        model = load_or_fit_model(options.cache_directory, table.name, table.X, table.y)
        catboost_seconds = time_catboost_row(table)
        full, compressed = (
            time_vacua_row(version, table.X_test) / catboost_seconds
            for version in (model, model.compress())
        )
        print(
            f"{table.name}: CatBoost takes {1000 * catboost_seconds:.1f} ms a row, the full model "
            f"{full:.1f} times that, and the compressed one {compressed:.1f}",
            flush=True,
        )


def benchmark_effects(strength, options):
    """Print the error and coverage of `effect`, and how often the true interaction ranks first.

    y is the sum of `MAIN_EFFECTS`, plus `strength` times the product of a random pair of columns.
    For normal columns, the product x_j x_k adds ρ_jk x_j² / 2 to the local effect of x_j.
    """
    errors = []
    coverages = []
    detection_count = 0
    for seed in range(options.seeds):
        X = sample_correlated_rows(2000, len(MAIN_EFFECTS), EFFECT_CORRELATION, seed)
        rng = np.random.default_rng(100 + seed)
        pair = np.sort(rng.choice(len(MAIN_EFFECTS), 2, replace=False))
        signal = sum(function(x) for function, x in zip(MAIN_EFFECTS, X.T, strict=True))
        signal += strength * X[:, pair].prod(axis=1)
        y = signal + rng.normal(0, 0.5, len(signal))
        model = load_or_fit_model(options.cache_directory, f"{strength}-{seed}", X, y)

        for j, function in enumerate(MAIN_EFFECTS):
            curvature = strength * EFFECT_CORRELATION ** np.ptp(pair) / 2 if j in pair else 0.0
            estimate = model.effect(j)
            expected = function(estimate.value) + curvature * estimate.value**2
            expected -= np.mean(function(X[:, j]) + curvature * X[:, j] ** 2)
            errors.append(np.sqrt(np.mean((estimate.effect - expected) ** 2)) / signal.std())
            coverages.append(np.mean((estimate.lower <= expected) & (expected <= estimate.upper)))
        strongest = model.interactions().iloc[0]
        if {strongest["first"], strongest["second"]} == {f"x{j}" for j in pair}:
            detection_count += 1
        print(f"  seed {seed}: {pair}, and {strongest.tolist()} is first", flush=True)

    summary = (
        f"error {np.mean(errors):.3f} standard deviations (worst {max(errors):.3f}), "
        f"coverage {np.mean(coverages):.0%}"
    )
    if strength:
        print(f"pairwise: {summary}, true pair first on {detection_count} of {options.seeds}")
    else:
        print(f"additive: {summary}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["shapley", "tables", "effects"])
    parser.add_argument("cases", nargs="*")
    parser.add_argument("--cache-directory", type=Path)
    parser.add_argument("--seeds", type=int, default=10)
    parser.add_argument("--skip-shap", action="store_true", help="without SHAP")
    parser.add_argument(
        "--max-time-ratio", type=float, default=10, help="the time ratio to stop SHAP at"
    )
    options = parser.parse_args()
    if options.part == "shapley":
        for name in options.cases or CASES:
            benchmark_shapley_case(name, options)
    elif options.part == "tables":
        benchmark_tables(options)
    else:
        for strength in (0, 0.5):
            benchmark_effects(strength, options)


if __name__ == "__main__":
    main()
