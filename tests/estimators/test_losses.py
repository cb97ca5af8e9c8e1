"""Likelihoods with a link through the estimators: losses, exposure, quantiles and rare classes."""

import copy

import numpy as np
import pandas as pd
import pytest
from scipy import optimize, special, stats

import vacua
from vacua import KernelLearningClassifier, KernelLearningRegressor
from vacua.kernels import Gaussian
from vacua.solvers import reweighting, solver

pytestmark = pytest.mark.usefixtures("short_training")


def make_policies(row_count, seed):
    """Return inputs, exposures, claim rates and claim counts."""
    rng = np.random.default_rng(seed)
    X = pd.DataFrame(rng.normal(size=(row_count, 3)), columns=["age", "power", "noise"])
    rates = 2 * np.exp(0.8 * X.age + 0.5 * np.sin(2 * X.power)).to_numpy()
    exposures = rng.uniform(0.1, 2, row_count)
    return X, exposures, rates, rng.poisson(rates * exposures)


X, EXPOSURES, _, COUNTS = make_policies(500, 0)
X_NEW, NEW_EXPOSURES, NEW_RATES, NEW_COUNTS = make_policies(1000, 1)


def compute_log_error(predicted, expected):
    return np.sqrt(np.mean(np.log(predicted / expected) ** 2))


@pytest.fixture(scope="module")
def model():
    return KernelLearningRegressor(loss="poisson").fit(X, COUNTS, exposure=EXPOSURES)


def test_the_mean_is_the_rate_times_the_exposure(model):
    rates = model.predict(X_NEW)
    assert compute_log_error(rates, NEW_RATES) < 0.2
    np.testing.assert_allclose(model.predict(X_NEW, exposure=NEW_EXPOSURES), rates * NEW_EXPOSURES)
    np.testing.assert_allclose(model.predict(X_NEW[:1], exposure=3), 3 * rates[:1])
    assert model.loss_weights_ == {"poisson": 1}
    assert model.feature_importances_[2] < 0.01 < model.feature_importances_[1]


def test_quantiles_and_variances_are_close_to_poissons(model):
    means, levels = NEW_RATES * NEW_EXPOSURES, [0.1, 0.5, 0.95]
    actual = model.predict_quantiles(X_NEW, levels, exposure=NEW_EXPOSURES)
    expected = stats.poisson.ppf(levels, means[:, None])
    np.testing.assert_array_equal(actual, actual.round())
    assert np.abs(actual - expected).mean() < 0.6
    _, stds = model.predict(X_NEW, return_std=True, exposure=NEW_EXPOSURES)
    assert np.median(stds / np.sqrt(means)) == pytest.approx(1, abs=0.15)
    interval = model.predict_interval(X_NEW, 0.8, exposure=NEW_EXPOSURES)
    np.testing.assert_array_equal(interval[:, 0], actual[:, 0])
    assert not model.predict_interval(X_NEW[:2], exposure=0).any()


def test_draws_are_counts_with_the_predicted_mean(model):
    draws = model.sample_y(X_NEW[:20], 2000)
    np.testing.assert_array_equal(draws, draws.round().clip(0))
    np.testing.assert_allclose(draws.mean(axis=1), model.predict(X_NEW[:20]), rtol=0.1, atol=0.1)
    assert model.sample_y(X_NEW[:20], 50, noise=False).min() > 0


def test_gradients_and_explanations_go_through_the_link(model):
    rows = X_NEW[:10]
    above, below = (model.predict(rows.assign(age=rows.age + step)) for step in (1e-6, -1e-6))
    expected = (above - below) / 2e-6
    np.testing.assert_allclose(model.predict_gradient(rows)[:, 0], expected, rtol=1e-3, atol=1e-5)
    explanation = model.explain(rows)
    totals = explanation.base_values + explanation.values.sum(axis=1)
    np.testing.assert_allclose(totals, model.predict(rows))
    effect = model.effect("age")
    assert np.corrcoef(effect.effect, np.exp(0.8 * effect.value))[0, 1] > 0.98


def test_a_saved_model_predicts_alike_and_takes_an_update(model, tmp_path):
    vacua.save(model, tmp_path / "model")
    loaded = vacua.load(tmp_path / "model")
    np.testing.assert_array_equal(loaded.predict(X_NEW), model.predict(X_NEW))
    np.testing.assert_array_equal(loaded.predict_interval(X_NEW), model.predict_interval(X_NEW))
    with pytest.raises(ValueError, match="fitted with exposure"):
        loaded.update(X_NEW, NEW_COUNTS)
    loaded.update(X_NEW, NEW_COUNTS, exposure=NEW_EXPOSURES)
    errors = [compute_log_error(each.predict(X_NEW), NEW_RATES) for each in (loaded, model)]
    assert errors[0] < errors[1]


@pytest.mark.parametrize("solver_name", ["cholesky", "cg", "nystrom", "clusters"])
def test_each_solver_finds_the_mode_of_the_penalized_deviance(solver_name, monkeypatch):
    monkeypatch.setattr(solver, "_REWEIGHTING_TOLERANCE", 0.005)
    x, y = X[["age"]][:60].to_numpy(), COUNTS[:60]
    fitted = KernelLearningRegressor(
        Gaussian(), np.eye(1), lam=0.02, solver=solver_name, loss="poisson"
    ).fit(x, y)
    (member,) = fitted.ensemble_.members
    eigenvalues, eigenvectors = np.linalg.eigh(np.exp(-((x - x.T) ** 2)))
    features = eigenvectors * np.sqrt(eigenvalues.clip(0) * member.kernel.variance)

    def compute_objective(coefficients):
        latent = np.log(y.mean()) + features @ coefficients
        penalty = member.likelihood.noise_variance * coefficients @ coefficients / 2
        return np.exp(latent).sum() - y @ latent + penalty

    expected = y.mean() * np.exp(features @ optimize.minimize(compute_objective, np.zeros(60)).x)
    tolerance = 0.02 if solver_name in ("cholesky", "cg") else 0.05
    assert compute_log_error(fitted.predict(x), expected) < tolerance


def test_a_solve_that_does_not_converge_says_so(monkeypatch):
    monkeypatch.setattr(reweighting, "MAX_ITERATIONS", 1)
    monkeypatch.setattr(solver, "_REWEIGHTING_TOLERANCE", 1e-9)
    with pytest.warns(UserWarning, match="poisson solve did not converge"):
        KernelLearningRegressor(loss="poisson").fit(X[:50], COUNTS[:50])


@pytest.fixture(scope="module")
def fitted():
    amounts = NEW_RATES**2 * np.random.default_rng(0).gamma(4, 1 / 4, 1000)
    return KernelLearningRegressor().fit(X_NEW[:500], amounts[:500])


def test_the_default_learns_a_multiplicative_target_under_the_log_link(fitted):
    assert fitted.loss_weights_["gamma"] > 0.7
    assert compute_log_error(fitted.predict(X_NEW[500:]), NEW_RATES[500:] ** 2) < 0.3
    ratios = fitted.predict_interval(X_NEW[500:], 0.5) / NEW_RATES[500:, None] ** 2
    np.testing.assert_allclose(stats.gamma.cdf(4 * ratios, 4).mean(axis=0), [0.25, 0.75], atol=0.07)


def test_groups_have_multiplicative_intercepts_and_a_new_group_gets_the_mean():
    rng, groups = np.random.default_rng(0), np.arange(1000) // 10
    factors = rng.lognormal(-0.32, 0.8, 100)
    y = rng.poisson(3 * NEW_RATES * factors[groups])
    fitted = KernelLearningRegressor(loss="poisson").fit(X_NEW, y, groups=groups)
    assert fitted.predict(X_NEW).mean() == pytest.approx(y.mean(), rel=0.15)
    assert (
        compute_log_error(fitted.predict(X_NEW, groups=groups), 3 * NEW_RATES * factors[groups])
        < 0.3
    )


def test_each_of_several_targets_has_separate_members():
    y = np.column_stack([NEW_RATES, 1000 / NEW_RATES])
    noisy = y[:200] * np.random.default_rng(0).gamma(20, 1 / 20, (200, 2))
    fitted = KernelLearningRegressor(loss="gamma").fit(X_NEW[:200], noisy)
    assert compute_log_error(fitted.predict(X_NEW[200:]), y[200:]) < 0.2
    assert fitted.predict_quantiles(X_NEW[:5], [0.1, 0.5, 0.9]).shape == (5, 2, 3)


def test_known_noise_weights_the_rows():
    rng = np.random.default_rng(0)
    x, grid = rng.random((80, 1)), np.linspace(0.1, 0.9, 50)[:, None]
    stds = np.where(np.arange(80) % 4, 1, 0.02)
    y = np.sin(6 * x[:, 0]) + stds * rng.normal(size=80)
    fitted = KernelLearningRegressor().fit(x, y, noise_std=stds)
    assert np.abs(fitted.predict(grid) - np.sin(6 * grid[:, 0])).mean() < 0.03
    assert not len(fitted.wild_rows_)


def test_outputs_stay_between_the_values_at_which_the_target_piles_up():
    y = (50 + 50 * X.age + 10 * X.noise.to_numpy()[::-1]).clip(0, 100)
    fitted = KernelLearningRegressor().fit(X, y)
    rows = 2 * X_NEW[:100]
    outputs = np.c_[fitted.predict(rows), fitted.predict_interval(rows), fitted.sample_y(rows, 5)]
    assert (outputs.min(), outputs.max()) == (0, 100)


@pytest.mark.parametrize(
    ("loss", "arguments", "message"),
    [
        ("gamma", {"y": [1, 2, 0, 0]}, "is 0 at row 2, but loss='gamma' needs .* positive"),
        (
            "poisson",
            {"y": [1, -2, 0, -1]},
            "is -2 at row 1, but loss='poisson' needs .* at least 0",
        ),
        ("tweedie", {"y": [0, 0, 0, 0]}, "needs a positive target"),
        ("huber", {}, "loss must be one of"),
        ("auto", {"exposure": [1, 1, -1, np.nan]}, "exposure has the value -1 at row 2"),
        ("auto", {"exposure": [1, None, 1, 1]}, r"exposure has a missing value \(NaN\) at row 1"),
        ("auto", {"exposure": [1, 1, 1, 0]}, "exposure is 0 but the target is not, at row 3"),
        ("auto", {"noise_std": [-0.5, 1, 1, 1]}, "noise_std has the value -0.5 at row 0"),
        ("auto", {"noise_std": [1, 1]}, r"4 rows, but noise_std has shape \(2,\)"),
    ],
)
def test_an_invalid_argument_is_refused_with_its_first_row(loss, arguments, message):
    with pytest.raises(ValueError, match=message):
        KernelLearningRegressor(loss=loss).fit(X[:4], **({"y": [1, 2, 3, 4]} | arguments))


@pytest.mark.parametrize("quantiles", [[0.5, 1], [], "median", [[0.5]]])
def test_invalid_quantiles_are_refused(model, quantiles):
    with pytest.raises(ValueError, match="quantiles must lie between 0 and 1"):
        model.predict_quantiles(X, quantiles)


def test_a_weak_effect_on_rare_counts_is_selected():
    rng = np.random.default_rng(4)
    inputs, exposures = rng.normal(size=(12_000, 4)), rng.uniform(0.1, 1, 12_000)
    counts = rng.poisson(0.1 * exposures * np.exp(0.2 * inputs[:, 0]))
    fitted = KernelLearningRegressor().fit(inputs, counts, exposure=exposures)
    assert fitted.get_support().tolist() == [True, False, False, False]
    assert fitted.predict(inputs).min() > 0


def test_a_residual_from_a_missing_input_is_no_outlier():
    inputs = X_NEW[:300].assign(power=np.where(np.arange(300) % 10, 0.0, 1.0))
    y = inputs.age + 100 * inputs.power + inputs.noise / 100
    inputs.loc[[0, 1, 2, 3, 4, 5], "power"] = np.nan
    assert not len(KernelLearningRegressor().fit(inputs, y).wild_rows_)


@pytest.mark.parametrize("class_weight", [None, "balanced"])
def test_a_separable_class_of_five_rows_is_predicted(class_weight):
    is_rare = np.arange(1000) % 100 == 0
    inputs = X_NEW.assign(age=X_NEW.age + 8 * is_rare)
    fitted = KernelLearningClassifier(class_weight=class_weight).fit(inputs[:500], is_rare[:500])
    np.testing.assert_array_equal(fitted.predict(inputs[500:]), is_rare[500:])


def test_weights_that_undo_undersampling_multiply_the_odds():
    y = np.random.default_rng(0).random(500) < special.expit(X.age)
    unweighted = KernelLearningClassifier().fit(X, y).predict_proba(X_NEW)
    weighted = KernelLearningClassifier().fit(X, y, np.where(y, 1, 30)).predict_proba(X_NEW)
    np.testing.assert_allclose(
        weighted[:, 0] / weighted[:, 1], 30 * unweighted[:, 0] / unweighted[:, 1]
    )


def test_the_tail_of_a_frequent_count_is_not_that_of_the_rare_ones():
    rng = np.random.default_rng(0)
    inputs, exposures = rng.normal(size=(3000, 2)), rng.uniform(0.1, 1, 3000)
    counts = rng.poisson(0.15 * exposures * np.exp(0.8 * inputs[:, 0]))
    fitted = KernelLearningRegressor(loss="poisson").fit(inputs, counts, exposure=exposures)
    rows = np.array([[0, 0], [1.5, 0], [2.5, 0]])
    expected = stats.poisson.ppf(0.99, fitted.predict(rows))
    np.testing.assert_allclose(fitted.predict_quantiles(rows, [0.99])[:, 0], expected, atol=1)


@pytest.mark.parametrize("unit", [1e-140, 1e140])
def test_the_unit_of_an_amount_only_scales_the_outputs(unit):
    amounts = np.exp(X.age[:60]) * (COUNTS[:60] + 0.3)
    expected, actual = (
        KernelLearningRegressor(loss="gamma").fit(X[:60], factor * amounts).predict_interval(X[:5])
        for factor in (1, unit)
    )
    np.testing.assert_allclose(actual, unit * expected, rtol=0.02)


def test_a_single_count_has_an_interval_within_the_support():
    fitted = KernelLearningRegressor(loss="poisson").fit(X[:1], [3])
    lower, upper = fitted.predict_interval(X[:1])[0]
    assert lower == 0
    assert upper > 6
    assert fitted.loss_weights_ == {"poisson": 1}


@pytest.mark.filterwarnings("ignore:The target has outliers")
@pytest.mark.parametrize("target", [0, -1])
def test_an_update_takes_a_target_that_the_chosen_loss_excludes(fitted, target):
    updated = copy.copy(fitted).update(X_NEW[-1:], [target])
    assert compute_log_error(updated.predict(X_NEW[:50]) + 1, NEW_RATES[:50] ** 2 + 1) < 1
