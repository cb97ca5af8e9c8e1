"""`propose`, and the goals, constraints and pending runs that it shares with `suggest`."""

import numpy as np
import pandas as pd
import pytest

from vacua import KernelLearningRegressor
from vacua.bayesopt.linear_constraints import LinearConstraints

pytestmark = pytest.mark.usefixtures("short_training", "short_search")

SPACE = {"a": (0, 1), "b": (0, 1), "stages": range(1, 6), "solvent": ["water", "ethanol"]}


@pytest.fixture
def short_search(monkeypatch):
    """Search fewer points, with fewer Metropolis steps."""
    monkeypatch.setattr("vacua.bayesopt.suggestion._INITIAL_POINT_COUNT", 100)
    monkeypatch.setattr("vacua.bayesopt.suggestion._NEIGHBOR_COUNT", 60)
    monkeypatch.setattr("vacua.bayesopt.suggestion._STEP_SIZES", [0.3, 0.1, 0.03])
    monkeypatch.setattr("vacua.bayesopt.hyperparameter_samples._METROPOLIS_STEPS_PER_STAGE", 3)


def measure_outcomes(X):
    loss = (X.a - 0.7) ** 2 + (X.b - 0.4) ** 2 + 0.03 * (X.stages - 3) ** 2
    outcomes = {"yield": 1 - loss - 0.2 * (X.solvent != "water"), "cost": X.b, "impurity": X.a}
    return pd.DataFrame(outcomes)


def fit_model(row_count):
    rng = np.random.default_rng(0)
    X = pd.DataFrame(rng.random((row_count, 2)), columns=["a", "b"])
    X["stages"] = rng.integers(1, 6, row_count)
    X["solvent"] = rng.choice(SPACE["solvent"], row_count)
    return KernelLearningRegressor(metric="diagonal").fit(X, measure_outcomes(X))


@pytest.fixture(scope="module")
def small_model():
    return fit_model(24)


@pytest.fixture(scope="module")
def large_model():
    """A model with too many rows for sampled kernels."""
    return fit_model(120)


@pytest.fixture(params=["small_model", "large_model"])
def model(request):
    return request.getfixturevalue(request.param)


def test_first_proposal_is_near_the_constrained_optimum(model):
    batch = model.propose(SPACE, 2, {"yield": "max"}, constraints={"impurity": (None, 0.5)})
    assert batch.stages.dtype.kind == "i"
    assert batch.loc[0, ["stages", "solvent"]].tolist() == [3, "water"]
    assert batch.loc[0, ["a", "b"]].tolist() == pytest.approx([0.5, 0.4], abs=0.08)


def test_two_objectives_spread_the_batch_along_the_front(model):
    space = SPACE | {"stages": 3, "solvent": "water"}
    batch = model.propose(space, 3, {"yield": "max", "cost": "min"})
    assert batch.a.tolist() == pytest.approx([0.7] * 3, abs=0.15)
    assert batch.b.max() < 0.5
    assert np.diff(np.sort(batch.b)).min() > 0.03


def test_number_as_goal_is_matched(model):
    assert model.propose(SPACE, 1, 0.333, target="cost").b[0] == pytest.approx(0.333, abs=0.01)


def test_pending_run_acts_as_an_earlier_row_of_the_batch(model):
    rng = np.random.default_rng(0)
    candidates = pd.DataFrame({"a": 0.7, "b": rng.random(50), "stages": 3, "solvent": "water"})
    goal = {"yield": "max", "cost": "min"}
    first, *others = model.suggest(candidates, 3, goal)
    assert model.suggest(candidates, 2, goal, pending=candidates.iloc[[first]]).tolist() == others


def test_one_new_category_does_not_fill_a_batch(model):
    space = SPACE | {"solvent": ["water", "acetone", "hexane"]}
    batch = model.propose(space, 2, "explore", target="yield")
    assert set(batch.solvent) == {"acetone", "hexane"}


def test_unmet_bound_warns_and_is_approached(small_model):
    with pytest.warns(UserWarning, match="No run has met"):
        batch = small_model.propose(
            SPACE, 1, {"cost": "min"}, constraints={"impurity": (1.1, None)}
        )
    assert batch.a[0] > 0.95


def test_proposals_meet_linear_constraints_and_are_reproducible(small_model):
    constraints = [({"a": 1, "b": 1}, 1, 1), ({"a": 10, "stages": 1}, None, 7)]
    space = SPACE | {"stages": range(5, 0, -2)}
    batch = small_model.propose(space, 6, target="yield", linear_constraints=constraints)
    assert (batch.a + batch.b - 1).abs().max() < 1e-14
    assert (10 * batch.a + batch.stages <= 7).all()
    assert set(batch.stages) <= {1, 3, 5}
    assert batch[["a", "b"]].min(axis=None) >= 0
    assert not batch.duplicated().any()
    repeated = small_model.propose(space, 6, target="yield", linear_constraints=constraints)
    assert batch.equals(repeated)


def test_projection_onto_a_simplex_is_the_nearest_point():
    keys = list("abcdef")
    constraints = LinearConstraints.from_argument(
        [(dict.fromkeys(keys, 1), 1, 1)], keys, dict.fromkeys(keys, (0, 1))
    )
    points = np.random.default_rng(0).random((50, 6))
    projected = constraints.project_points(points, is_fixed=np.zeros(6, bool))
    shifts = (points - projected).max(axis=1, where=projected > 0, initial=-1, keepdims=True)
    np.testing.assert_allclose(projected, np.maximum(points - shifts, 0), atol=1e-14)
    np.testing.assert_allclose(projected.sum(axis=1), 1, 1e-14)


def test_discrete_factors_meet_an_equality_in_an_unnamed_table():
    X = np.random.default_rng(0).integers(10, size=(10, 3))
    model = KernelLearningRegressor(metric="scalar").fit(X, X @ [1.0, 2, 0])
    space = {0: range(10), 1: range(10), 2: [0.5, 2, 7]}
    batch = model.propose(space, 5, linear_constraints=[({0: 2, 1: 1, 2: 1}, 12, 12)])
    assert (batch @ [2, 1, 1] == 12).all()
    assert set(batch[2]) <= {2, 7}


@pytest.mark.parametrize("row_count", [30, 140])
def test_measured_run_is_repeated_only_with_noise(row_count):
    rng = np.random.default_rng(0)
    x = np.linspace(0, 1, row_count)[:, None]
    y = -((x[:, 0] - 0.5) ** 2)
    candidates = np.vstack([x, [[0.01], [0.01], [0.02]]])
    model = KernelLearningRegressor(metric="scalar").fit(x, y)
    assert sorted(candidates[model.suggest(candidates, 2), 0]) == [0.01, 0.02]
    assert sorted(model.propose({0: candidates[:, 0]}, 2)[0]) == [0.01, 0.02]
    model.fit(x, y + 0.03 * rng.normal(size=row_count))
    assert model.suggest(candidates, 1)[0] == pytest.approx(row_count / 2, rel=0.3)


def test_imprecise_run_does_not_attract_the_batch():
    x = np.linspace(0, 1, 15)[:, None]
    y = -((x[:, 0] - 0.25) ** 2) + 0.01 * np.random.default_rng(0).normal(size=15)
    y[11] += 0.4
    noise_std = np.where(np.arange(15) == 11, 0.5, 0.01)
    model = KernelLearningRegressor(metric="scalar").fit(x, y, noise_std=noise_std)
    assert model.propose({0: (0, 1)}, 1)[0][0] == pytest.approx(0.25, abs=0.1)


FIXED_SPACE = {"a": 0.5, "b": 0.5, "stages": range(2), "solvent": "water"}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"space": [1, 2]}, "space must map"),
        ({"space": {}}, "lacks 'a', 'b', 'stages'"),
        ({"space": SPACE | {"heat": (0, 1)}}, "has 'heat', but"),
        ({"space": SPACE | {"a": (1, 0)}}, "'a' is empty"),
        ({"space": SPACE | {"a": (0, None)}}, "finite"),
        ({"space": SPACE | {"a": ["low"]}}, "'a'.*low"),
        ({"space": SPACE | {"stages": range(3, 3)}}, "'stages' is empty"),
        ({"space": SPACE | {"solvent": []}}, "'solvent' is empty"),
        ({"space": FIXED_SPACE}, "4 rows: the space has 2 points"),
        ({"linear_constraints": [({"a": 1, "b": 1}, 2.5, None)]}, "no point that meets"),
        ({"linear_constraints": [({"a": 1}, 0.6, 1), ({"a": 1}, 0, 0.5)]}, "no point that meets"),
        ({"linear_constraints": [({"stages": 2}, 5, 5)]}, "no point that meets"),
        ({"linear_constraints": [({"solvent": 1}, 0, 1)]}, "'solvent', which is not a numeric"),
        ({"linear_constraints": ({"a": 1}, 0, 1)}, "must be a list of"),
        ({"goal": {}}, "goal is empty"),
        ({"goal": {"purity": "max"}}, "not 'purity'"),
        ({"goal": {"yield": "max", "cost": "explore"}}, "cannot combine"),
        ({"goal": {"yield": np.nan}}, "goal must be"),
        ({"target": "cost"}, "target must be None"),
        ({"constraints": {"a": (0, 1)}}, "not 'a'"),
        ({"constraints": {"cost": 0.5}}, r"must be \(lower, upper\)"),
        ({"constraints": {"cost": (1, 0)}}, "'cost' is empty"),
        ({"constraints": {"cost": (1, 1)}}, "allows only 1"),
        ({"pending": pd.DataFrame({"a": [0.5]})}, "In pending.*'b'"),
    ],
)
def test_invalid_arguments_are_rejected(small_model, arguments, message):
    with pytest.raises(ValueError, match=message):
        small_model.propose(**{"space": SPACE, "goal": {"yield": "max"}} | arguments)
