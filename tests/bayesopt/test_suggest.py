"""`suggest`, and the kernels that it samples for few rows."""

import numpy as np
import pandas as pd
import pytest
from sklearn.gaussian_process.kernels import RBF, Matern

from vacua import KernelLearningRegressor
from vacua.bayesopt.hyperparameter_samples import (
    HyperparameterSamples,
    Observations,
    sample_hyperparameters,
)
from vacua.bayesopt.kernel_prior import InputSpace, KernelBatch


def compute_reference_gram(kernels, index, X):
    """Return the Gram matrix of one kernel on two numeric columns, from scikit-learn's kernels."""
    rates = kernels.rates[index]
    length_scales = (2 * rates) ** -0.5
    matern_weight = kernels.matern_weight[index]
    product_gram = (1 - matern_weight) * RBF(length_scales)(X)
    product_gram += matern_weight * Matern(length_scales * (5 / 3) ** 0.5, nu=2.5)(X)

    column_weights = rates / (1 + rates) / np.sum(rates / (1 + rates))
    additive_gram = sum(
        column_weights[j] * RBF(length_scales[j] / 2**0.5)(X[:, [j]]) for j in (0, 1)
    )
    additive_weight = kernels.additive_weight[index]
    K = (1 - additive_weight) * product_gram + additive_weight * additive_gram

    quadratic = (12 * (X - 0.5) ** 2 - 1).sum(axis=1)
    return K + kernels.quadratic_variance[index] * np.outer(quadratic, quadratic) / 2 + 1


def test_sampled_kernels_match_the_dense_posterior_and_marginal_likelihood():
    rng = np.random.default_rng(0)
    X = rng.random((14, 2))
    y = np.append([0, 1], rng.random(7))
    counts = np.arange(1.0, 10)
    observations = Observations(InputSpace(np.zeros(2, bool)), X[:9], y, counts)
    parameters = rng.normal(size=(2, 8)) / 2
    parameters[:, 3] = 1  # a noise variance well above the jitter
    kernels = KernelBatch(observations.space, parameters)
    belief = HyperparameterSamples.from_parameters(observations, parameters).predict_belief(X[9:])

    warped_targets, warp_derivatives = kernels.warp_targets(y)
    perturbed_y = y.copy()
    perturbed_y[4] += 1e-7
    warp_changes = kernels.warp_targets(perturbed_y)[0] - warped_targets
    finite_differences = (warp_changes[:, 4] - warp_changes[:, 0]) / 1e-7
    assert finite_differences == pytest.approx(warp_derivatives[:, 4], 1e-4)

    expected_log_likelihoods = []
    for index, center in enumerate(warped_targets.mean(axis=1)):
        z = warped_targets[index] - center
        K = compute_reference_gram(kernels, index, X)
        A = K[:9, :9] + np.diag(kernels.noise_variance[index] / counts)
        squared_norm = z @ np.linalg.solve(A, z)
        mean = center + K[9:, :9] @ np.linalg.solve(A, z)
        covariance = squared_norm / 6 * (K[9:, 9:] - K[9:, :9] @ np.linalg.solve(A, K[:9, 9:]))
        np.testing.assert_allclose(belief.mean[index], mean, 1e-4)
        np.testing.assert_allclose(belief.variance[index], covariance.diagonal(), 1e-4)
        np.testing.assert_allclose(belief.compute_covariance(2)[index], covariance[2], 1e-4)
        log_jacobian = np.log(warp_derivatives[index]).sum()
        log_density = -np.linalg.slogdet(A).logabsdet / 2 - 4 * np.log(squared_norm)
        expected_log_likelihoods.append(log_jacobian + log_density)
    actual_log_likelihoods = observations.compute_log_likelihoods(parameters)
    np.testing.assert_allclose(actual_log_likelihoods, expected_log_likelihoods, atol=1e-4)


def test_sampled_rates_identify_the_relevant_column():
    X = np.random.default_rng(0).random((20, 3))
    y = np.sin(7 * X[:, 1]) / 2 + 0.5
    observations = Observations(InputSpace(np.zeros(3, bool)), X, y, np.ones(20))
    parameters = sample_hyperparameters(observations, np.random.default_rng(0))
    rates = np.median(KernelBatch(observations.space, parameters).rates, axis=0)
    assert rates[1] > 10 * max(rates[0], rates[2])


def test_three_batches_reach_the_top_three_of_1500_candidates():
    rng = np.random.default_rng(0)
    X = pd.DataFrame({"dose": 10 ** rng.uniform(-4, 0, 1500), "time": rng.random(1500)})
    X["salt"] = rng.choice(list("abc"), 1500)
    y = (np.log10(X.dose) + 3) ** 2 / 4 + 4 * (X.time - 0.6) ** 2 + np.where(X.salt == "b", 0, 0.5)
    model = KernelLearningRegressor().fit(X[:8], y[:8])
    measured_rows = np.arange(8)
    for _ in range(3):
        batch = model.suggest(X, goal="min")
        model.update(X.iloc[batch], y[batch])
        measured_rows = np.append(measured_rows, batch)
    assert (y < y[measured_rows].min()).sum() <= 2


@pytest.mark.parametrize("n", [15, 150])
def test_suggestions_follow_the_goal_and_the_target(n):
    rng = np.random.default_rng(0)
    x = rng.uniform(0, 6, (n, 1))
    y = np.column_stack([np.sin(x), -np.sin(x)]) + 0.02 * rng.normal(size=(n, 2))
    model = KernelLearningRegressor().fit(x, pd.DataFrame(y, columns=["up", "down"]))

    grid = np.repeat(np.linspace(0, 6, 601), 2)[:, None]
    for goal, target, optimum in (("max", "up", 1.57), ("min", 0, 4.71), ("max", "down", 4.71)):
        suggestions = grid[model.suggest(grid, 3, goal, target=target), 0]
        assert abs(suggestions[0] - optimum) < 0.2
        assert len(set(suggestions)) == 3

    wide_grid = np.linspace(-3, 9, 100)[:, None]
    low, high = np.sort(wide_grid[model.suggest(wide_grid, 2, "explore", target=0), 0])
    assert low < 0 < 6 < high
    with pytest.raises(ValueError, match=r"target must be one of \['up', 'down'\]"):
        model.suggest(grid)


@pytest.fixture(scope="module")
def constant_model():
    X = pd.DataFrame({"salt": list("aaabbb"), "heat": 20.0})
    return KernelLearningRegressor().fit(X, np.zeros(6))


CANDIDATES = pd.DataFrame({"salt": list("aabbccdd"), "heat": 20.0})


def test_constant_targets_lead_to_unseen_categories(constant_model):
    assert set(CANDIDATES.salt[constant_model.suggest(CANDIDATES, 2)]) == {"c", "d"}


@pytest.mark.parametrize(
    ("candidates", "options", "message"),
    [
        (CANDIDATES[:0], {}, "no candidates"),
        ([], {}, "no candidates"),
        (CANDIDATES, {"n": 9}, "9 rows from 8 candidates"),
        (CANDIDATES, {"n": 0}, "n must be"),
        (CANDIDATES, {"n": 1, "goal": "best"}, "goal must be"),
        (CANDIDATES[["heat"]], {}, "'salt'"),
    ],
)
def test_suggest_rejects_invalid_arguments(constant_model, candidates, options, message):
    with pytest.raises(ValueError, match=message):
        constant_model.suggest(candidates, **options)
