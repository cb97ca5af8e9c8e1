"""The cases of entry_points.py, each of which pairs one of vacua's calls with a baseline.

Constructing a case must be cheap, so that a run of a few calls is short. Any slow setup belongs in
a `Fixture`. Each generator takes the training data `X` and `y`, and rows `X_new` to predict.
"""

import copy
import subprocess
import sys
from collections.abc import Callable
from functools import partial
from itertools import combinations
from typing import Any, NamedTuple

import catboost
import joblib
import numpy as np
import theory
from matplotlib.figure import Figure
from scipy import linalg, stats
from sklearn.datasets import make_friedman1
from sklearn.decomposition import PCA
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.gaussian_process.kernels import RBF
from sklearn.inspection import partial_dependence, permutation_importance
from sklearn.kernel_ridge import KernelRidge
from sklearn.metrics.pairwise import rbf_kernel
from sklearn.model_selection import GridSearchCV
from sklearn.neighbors import NearestNeighbors
from sklearn.neural_network import MLPRegressor
from threadpoolctl import ThreadpoolController
from timing import Fixture, extrapolate_boosting, extrapolate_repeats

import vacua
from vacua import datasets, landscape
from vacua.estimators import selection_stability
from vacua.report import landscape_plots

MAX_DENSE_ROWS = 4000  # for a case whose baseline stores a whole Gram matrix
MAX_REPEATED_SOLVE_ROWS = 2000  # for a case or baseline that runs many dense solves
CATBOOST_OPTIONS = {"verbose": False, "allow_writing_files": False}
THREAD_POOLS = ThreadpoolController()


class Baseline(NamedTuple):
    name: str
    call: Callable[[], Any]


class Case(NamedTuple):
    name: str
    call: Callable[[], Any]
    baseline: Baseline


def solve_dense(X, y, return_gradient=False):
    """Return α, or with `return_gradient` the gradient of J, by plain SciPy on `X` and `y`."""
    n, d = X.shape
    lam = 0.01
    with THREAD_POOLS.limit(limits=1 if n <= 1000 else None):  # faster for small systems
        K = rbf_kernel(X, gamma=1 / d)
        alpha = linalg.cho_solve(linalg.cho_factor(K + n * lam * np.eye(n)), y)
        if not return_gradient:
            return alpha
        W = K * np.outer(alpha, alpha)
        return (X.T * W.sum(axis=1) - X.T @ W) @ X


def warm_up_vacua():
    """Load the compiled loops, so that the first timed fit excludes that cost."""
    X = np.random.default_rng(0).normal(size=(500, 5))
    vacua.KernelLearningRegressor().fit(X, np.sin(X[:, 0] * X[:, 1])).predict(X)


def require_fixture(fixture, call):
    """Return a function that evaluates `fixture`, which is not timed, and then `call`."""

    def run_call():
        fixture()
        return call()

    return run_call


def generate_estimator_cases(X, y, X_new, directory):
    """Yield the cases of all estimators. Their files are written to `directory`."""
    fitted_model = Fixture(lambda: vacua.KernelLearningRegressor().fit(X, y))
    peer = Fixture(lambda: catboost.CatBoostRegressor(**CATBOOST_OPTIONS).fit(X, y))

    def copy_model():
        """Return a model with empty caches, as after loading."""
        return copy.deepcopy(fitted_model())

    model = Fixture(copy_model)
    peer_fit = Baseline("CatBoost", peer.recompute_value)
    yield Case("regressor fit", fitted_model.recompute_value, peer_fit)
    yield Case(
        "selection_stability, one draw",
        lambda: selection_stability(model(), X, y, draws=1),
        peer_fit,
    )
    yield from generate_prediction_cases(X, y, X_new, model, copy_model, peer)
    yield from generate_explanation_cases(X, y, X_new, model, copy_model, peer)
    yield from generate_storage_cases(directory, model)

    X_dense = X[:MAX_DENSE_ROWS]
    y_dense = y[:MAX_DENSE_ROWS]
    if len(X) <= MAX_DENSE_ROWS:
        dense_model = fitted_model
    else:
        dense_model = Fixture(lambda: vacua.KernelLearningRegressor().fit(X_dense, y_dense))
    yield from generate_posterior_cases(X_dense, y_dense, X_new, dense_model)
    yield from generate_additive_cases(X, y)


def generate_prediction_cases(X, y, X_new, model, copy_model, peer):
    """Yield the predictions of the fixture `model`, against kernel ridge or the CatBoost `peer`."""
    labels = np.digitize(y, [-0.5, 0.5])
    row = X_new[:1]
    classifier = Fixture(lambda: vacua.KernelLearningClassifier().fit(X, labels))
    # With these attributes, the ridge costs as much to predict as one fitted on all rows.
    ridge = KernelRidge(kernel="rbf").fit(X[:10], y[:10])
    ridge.X_fit_ = X.to_numpy()
    ridge.dual_coef_ = y.to_numpy()
    neighbors = NearestNeighbors(n_neighbors=23, algorithm="brute").fit(X)

    def compute_gaussian_gradients():
        weights = rbf_kernel(X_new, X) * y.to_numpy()
        return weights @ X.to_numpy() - weights.sum(axis=1, keepdims=True) * X_new.to_numpy()

    def fit_peer_classifier(tree_count):
        return catboost.CatBoostClassifier(tree_count, **CATBOOST_OPTIONS).fit(X, labels)

    ridge_predict = Baseline("KernelRidge.predict", lambda: ridge.predict(X_new))
    ridge_and_neighbors = Baseline(
        "the same and 23 neighbours", lambda: (ridge.predict(X_new), neighbors.kneighbors(X_new))
    )
    yield Case(
        "classifier fit",
        classifier.recompute_value,
        Baseline("CatBoost, classes", extrapolate_boosting(fit_peer_classifier)),
    )
    yield Case("predict", lambda: model().predict(X_new), ridge_predict)
    yield Case("predict_proba", lambda: classifier().predict_proba(X_new), ridge_predict)
    yield Case(
        "predict one row",
        lambda: model().predict(row),
        Baseline("CatBoost.predict", lambda: peer().predict(row)),
    )
    uncertainty_calls = {
        "predict_interval": lambda: model().predict_interval(X_new),
        "predict_interval, first call": lambda: copy_model().predict_interval(X_new),
        "predict with std": lambda: model().predict(X_new, return_std=True),
        "is_far": lambda: model().is_far(X_new),
    }
    for name, call in uncertainty_calls.items():
        yield Case(name, call, ridge_and_neighbors)
    yield Case(
        "predict_gradient",
        lambda: model().predict_gradient(X_new),
        Baseline("NumPy, Gaussian", compute_gaussian_gradients),
    )


def generate_explanation_cases(X, y, X_new, model, copy_model, peer):
    """Yield the explanation methods. A model caches their work, so most run on `copy_model()`."""
    pca = Fixture(lambda: PCA(2).fit(X))
    projections = Fixture(lambda: model().transform(X_new[:1]))
    permutation = Baseline(
        "permutation_importance",
        lambda: permutation_importance(model(), X[:256], y[:256], n_repeats=1),
    )

    def compute_dependence(columns, row_count, grid_size):
        return partial_dependence(model(), X[:row_count], columns, grid_resolution=grid_size)

    def compute_pair_dependences():
        return [compute_dependence(pair, 64, 5) for pair in combinations(X.columns[:4], 2)]

    def compute_peer_shap_values():
        return peer().get_feature_importance(catboost.Pool(X_new[:100]), "ShapValues")

    yield Case("importances", lambda: copy_model().feature_importances_, permutation)
    yield Case("get_support", lambda: copy_model().get_support(), permutation)
    yield Case("components_", lambda: copy_model().components_, permutation)
    yield Case(
        "transform",
        require_fixture(projections, lambda: model().transform(X_new)),
        Baseline("PCA.transform", lambda: pca().transform(X_new)),
    )
    yield Case(
        "explain, 100 rows",
        lambda: copy_model().explain(X_new[:100]),
        Baseline("CatBoost's Shapley values", compute_peer_shap_values),
    )
    yield Case(
        "effect",
        lambda: copy_model().effect("x0"),
        Baseline("partial_dependence", lambda: compute_dependence(["x0"], 256, 20)),
    )
    yield Case(
        "interactions",
        lambda: copy_model().interactions(),
        Baseline("partial_dependence of 6 pairs", compute_pair_dependences),
    )


def generate_storage_cases(directory, model):
    """Yield saving and loading the fixture `model` in `directory`, against joblib."""
    model_file = Fixture(lambda: vacua.save(model(), directory / "model"))
    pickle_file = Fixture(lambda: joblib.dump(model(), directory / "pickle"))
    load_model = require_fixture(model_file, lambda: vacua.load(directory / "model"))
    load_pickle = require_fixture(pickle_file, lambda: joblib.load(directory / "pickle"))
    yield Case(
        "save", model_file.recompute_value, Baseline("joblib.dump", pickle_file.recompute_value)
    )
    yield Case("load", load_model, Baseline("joblib.load", load_pickle))


def generate_posterior_cases(X, y, X_new, fitted_model):
    """Yield the posterior's methods, against scikit-learn's GP with a fixed kernel."""

    def fit_process(X, y):
        kernel = RBF(X.shape[1] ** 0.5)
        return GaussianProcessRegressor(kernel, alpha=0.01, optimizer=None).fit(X, y)

    def compute_loo_residuals():
        inverse = linalg.inv(rbf_kernel(X) + np.eye(len(X)), assume_a="pos")
        return inverse @ y / inverse.diagonal()

    def select_by_expected_improvement():
        mean, std = process().predict(X_new, return_std=True)
        z = (mean - y.max()) / std
        return np.argsort(-std * (z * stats.norm.cdf(z) + stats.norm.pdf(z)))[:4]

    process = Fixture(lambda: fit_process(X, y))
    model = Fixture(lambda: copy.deepcopy(fitted_model()))
    # The process is factorized before its timing too.
    factorization = Fixture(lambda: model().predict(X_new[:2], return_cov=True))
    X_query = X_new[:500]
    X_added = X[:50] + 0.1
    y_added = y[:50]

    yield Case(
        "loo_residuals",
        lambda: model().loo_residuals(),
        Baseline("SciPy, an inverse", compute_loo_residuals),
    )
    yield Case(
        "predict with cov, 500 rows",
        require_fixture(factorization, lambda: model().predict(X_query, return_cov=True)),
        Baseline(
            "Gaussian process, covariance", lambda: process().predict(X_query, return_cov=True)
        ),
    )
    yield Case(
        "sample_y, 500 rows × 100",
        require_fixture(factorization, lambda: model().sample_y(X_query, 100)),
        Baseline("Gaussian process, sample_y", lambda: process().sample_y(X_query, 100)),
    )
    yield Case(
        "suggest, 4 of 2,000",
        require_fixture(factorization, lambda: model().suggest(X_new)),
        Baseline("Gaussian process, improvement", select_by_expected_improvement),
    )
    yield Case(
        "update, 50 rows",
        lambda: copy.deepcopy(fitted_model()).update(X_added, y_added),
        Baseline(
            "Gaussian process, solved again",
            lambda: fit_process(np.vstack([X, X_added]), np.append(y, y_added)),
        ),
    )


def generate_additive_cases(X, y):
    """Yield the fits of multiple kernels and of ridge functions."""
    X_subset = X[:MAX_REPEATED_SOLVE_ROWS]
    y_subset = y[:MAX_REPEATED_SOLVE_ROWS]
    grid = {"alpha": [0.01, 0.1, 1], "gamma": np.array([0.1, 1]) / X.shape[1]}
    search = GridSearchCV(KernelRidge(kernel="rbf"), grid)
    yield Case(
        "MultipleKernelRegressor fit",
        lambda: vacua.MultipleKernelRegressor().fit(X_subset, y_subset),
        Baseline("KernelRidge, grid of 6", lambda: search.fit(X_subset, y_subset)),
    )
    yield Case(
        "RidgeFunctionRegressor fit",
        lambda: vacua.RidgeFunctionRegressor().fit(X, y),
        Baseline("MLPRegressor", lambda: MLPRegressor(max_iter=1000, random_state=0).fit(X, y)),
    )


def generate_problem_cases(X, y, X_new, directory):
    """Yield the cases of `Problem`, the landscape and the datasets. Plots go to `directory`."""
    X = X[:MAX_DENSE_ROWS].to_numpy()
    y = y[:MAX_DENSE_ROWS].to_numpy()
    X_new = X_new.to_numpy()
    n, d = X.shape
    U = np.eye(3, d)

    def build_problem():
        return vacua.Problem(X, y, lam=0.01)

    def build_gradient_baseline(row_count, repeat_count):
        call = partial(solve_dense, X[:row_count], y[:row_count], return_gradient=True)
        name = f"dense gradient, {row_count:,} rows × {repeat_count}"
        return Baseline(name, extrapolate_repeats(call, repeat_count))

    def render_plot(plot, *arguments):
        figure = Figure()
        plot(*arguments, ax=figure.subplots())
        figure.savefig(directory / "plot.png")

    minimizer = Fixture(lambda: build_problem().minimizer(1 / d))
    one_gradient = build_gradient_baseline(n, 1)
    descent = build_gradient_baseline(500, 300)
    search = descent if n <= 500 else build_gradient_baseline(n, 10)
    yield Case(
        "Problem.value",
        lambda: build_problem().value(1 / d),
        Baseline("SciPy, dense", lambda: solve_dense(X, y)),
    )
    yield Case("Problem.gradient", lambda: build_problem().gradient(1 / d), one_gradient)
    yield Case(
        "minimizer(X)",
        lambda: minimizer()(X_new),
        Baseline("rbf_kernel", lambda: rbf_kernel(X_new, X) @ minimizer().alpha),
    )
    yield Case(
        "value_at_infinity",
        lambda: build_problem().value_at_infinity(),
        Baseline("numpy.unique", lambda: np.unique(X, axis=0, return_inverse=True)),
    )
    yield Case("find_vacua", lambda: vacua.find_vacua(build_problem()), search)
    yield Case("table_scales", lambda: landscape.table_scales(X, y), descent)
    yield Case(
        "detector_bounds", lambda: landscape.detector_bounds(build_problem(), 0.1), one_gradient
    )
    if n <= 500:  # these repeat a solve, whose cost on more rows the cases above show
        iterative_calls = {
            "vacuum_path, one step": lambda: landscape.vacuum_path(build_problem(), [0.1]),
            "gradient_flow": lambda: landscape.gradient_flow(build_problem(), 1 / d, max_steps=50),
            "certify": lambda: landscape.certify(build_problem(), U=U),
            "detect_scale": lambda: landscape.detect_scale(build_problem(), 1 / d, 10.0),
            "PointAtInfinity.test": lambda: landscape.PointAtInfinity(build_problem()).test(),
            "plot_scales": partial(render_plot, landscape_plots.plot_scales, build_problem(), []),
            "plot_slice": partial(render_plot, landscape_plots.plot_slice, build_problem()),
        }
        for name, call in iterative_calls.items():
            yield Case(name, call, descent)

    grams = Fixture(lambda: [rbf_kernel(X[:1000, [j]]) for j in range(5)])
    dense_solves = extrapolate_repeats(partial(solve_dense, X[:1000], y[:1000]), 50)
    yield Case(
        "learn_kernel_weights",
        lambda: vacua.learn_kernel_weights(grams(), y[:1000]),
        Baseline("50 dense solves", dense_solves),
    )

    scatter = Baseline(
        "Matplotlib, a scatter", partial(render_plot, lambda ax: ax.scatter(X[:, 0], X[:, 1], c=y))
    )
    sigma = U.T @ U
    yield Case("plot_metric", partial(render_plot, landscape_plots.plot_metric, sigma), scatter)
    yield Case(
        "plot_target", partial(render_plot, landscape_plots.plot_target, X, y, sigma), scatter
    )

    friedman = Baseline("make_friedman1", lambda: make_friedman1(n, d, random_state=0))
    for name in ("single_scale", "two_scale", "multi_scale", "nested_scale", "oriented_clusters"):
        yield Case(name, partial(getattr(datasets, name), n, noise_columns=d - 2), friedman)
    yield Case("variable_selection", lambda: datasets.variable_selection(n, d), friedman)


def generate_theory_cases(X, y, X_new, directory):
    """Yield the calls of `vacua.theory`, each against one dense gradient."""
    X = X[:MAX_REPEATED_SOLVE_ROWS].to_numpy()
    y = y[:MAX_REPEATED_SOLVE_ROWS].to_numpy()
    n, d = X.shape
    one_gradient = Baseline(
        f"dense gradient, {n:,} rows × 1", lambda: solve_dense(X, y, return_gradient=True)
    )
    for name, (_, call) in theory.build_calls(n, d).items():
        yield Case(name, call, one_gradient)


def generate_command_cases(X, y, X_new, directory):
    """Yield the commands, run in `directory`, against scripts of pandas and CatBoost."""
    table_file = Fixture(lambda: X.assign(y=y).to_csv(directory / "rows.csv", index=False))

    def build_python_call(fixture, arguments):
        command = [sys.executable, *arguments]
        call = partial(subprocess.run, command, cwd=directory, check=True, capture_output=True)
        return require_fixture(fixture, call)

    def build_command_call(fixture, command_line):
        return build_python_call(fixture, ["-m", "vacua", *command_line.split()])

    def build_script_call(fixture, statement):
        preamble = (
            "import catboost, pandas; X = pandas.read_csv('rows.csv'); y = X.pop('y'); "
            f"model = catboost.CatBoostRegressor(**{CATBOOST_OPTIONS}); "
        )
        return build_python_call(fixture, ["-c", preamble + statement])

    model_file = Fixture(build_command_call(table_file, "fit rows.csv --target y --out fitted"))
    peer_file = Fixture(build_script_call(table_file, "model.fit(X, y).save_model('trees')"))
    prediction = "X.assign(prediction=model.load_model('trees').predict(X))"
    peer_fit = Baseline("pandas and CatBoost, fit", peer_file.recompute_value)
    peer_predict = Baseline(
        "pandas and CatBoost, predict", build_script_call(peer_file, prediction)
    )
    peer_export = Baseline(
        "pandas and CatBoost, to CSV",
        build_script_call(peer_file, prediction + ".to_csv('out.csv')"),
    )

    def build_case(fixture, command_line, baseline):
        name = f"vacua {command_line.split()[0]}"
        return Case(name, build_command_call(fixture, command_line), baseline)

    yield Case("vacua fit", model_file.recompute_value, peer_fit)
    yield build_case(model_file, "predict fitted rows.csv --out out.csv", peer_export)
    yield build_case(model_file, "evaluate fitted rows.csv", peer_predict)
    yield build_case(model_file, "report fitted --out report.html", peer_fit)
    yield build_case(table_file, "scales rows.csv --target y", peer_fit)
    if X.size < 5000:  # the demo uses its own small table
        yield build_case(table_file, "demo diabetes", peer_fit)


GROUPS = {
    "estimators": generate_estimator_cases,
    "problem": generate_problem_cases,
    "theory": generate_theory_cases,
    "commands": generate_command_cases,
}
