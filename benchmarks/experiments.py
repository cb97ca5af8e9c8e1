"""Compare Bayesian optimization by `propose` with BoTorch.

    python benchmarks/experiments.py DIRECTORY [--problems ...] [--methods ...] [--seeds N]

Both start from the same 12 Sobol points, and run five batches of four. The regret is the distance
from the optimum of the best feasible point, or the gap in hypervolume, by the noiseless values.
Each result is cached in DIRECTORY. Times are CPU seconds of fitting and proposing, on one thread.
"""

import argparse
import json
import warnings
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
import torch
from botorch import test_functions
from botorch.acquisition import GenericMCObjective, qLogNoisyExpectedImprovement
from botorch.acquisition.multi_objective.logei import qLogNoisyExpectedHypervolumeImprovement
from botorch.fit import fit_gpytorch_mll
from botorch.models import MixedSingleTaskGP, SingleTaskGP
from botorch.models.transforms import Normalize
from botorch.optim import optimize_acqf, optimize_acqf_mixed_alternating
from botorch.sampling import SobolQMCNormalSampler
from botorch.test_functions.synthetic import ConstrainedGramacy, KeaneBumpFunction
from botorch.utils.multi_objective.box_decompositions.dominated import DominatedPartitioning
from gpytorch.mlls import ExactMarginalLogLikelihood
from scipy import stats
from threadpoolctl import threadpool_limits
from timing import time_call

from vacua import KernelLearningRegressor

INITIAL_ROW_COUNT = 12
BATCH_COUNT = 5
BATCH_SIZE = 4


class Func2C:
    """The problem of Ru et al. (2020), in which two categories select the terms of a sum."""

    bounds = torch.tensor([[-1, -1, 0, 0], [1, 1, 2, 4]], dtype=torch.float64)
    optimal_value = -0.20632569

    def evaluate_true(self, X):
        a, b = 2 * X[:, :2].T
        rosenbrock = (100 * (b - a**2) ** 2 + (a - 1) ** 2) / 300
        camel = ((4 - 2.1 * a**2 + a**4 / 3) * a**2 + a * b + (4 * b**2 - 4) * b**2) / 10
        beale = sum((c - a + a * b**k) ** 2 for k, c in enumerate([1.5, 2.25, 2.625], 1)) / 50
        terms = torch.column_stack([rosenbrock, camel, beale, beale, beale])
        return terms.gather(1, X[:, 2:].long()).sum(dim=1)


class Gramacy(ConstrainedGramacy):
    _optimal_value = 0.59978805  # BoTorch rounds it up, which would make small regrets negative


class Problem(NamedTuple):
    """A `function` to minimize, with BoTorch's interface, and the noise of each objective."""

    function: object
    noise_std: tuple[float, ...] = (0.0,)
    categorical_columns: tuple[int, ...] = ()

    @property
    def objective_count(self):
        return getattr(self.function, "num_objectives", 1)

    def evaluate_outcomes(self, X):
        """Return the objectives at `X`, followed by slacks that must be nonnegative."""
        columns = [self.function.evaluate_true(torch.tensor(X))]
        if hasattr(self.function, "evaluate_slack_true"):
            columns.append(self.function.evaluate_slack_true(torch.tensor(X)))
        return torch.column_stack(columns).numpy()


PROBLEMS = {
    "hartmann6": Problem(test_functions.Hartmann(6)),
    "func2c": Problem(Func2C(), categorical_columns=(2, 3)),
    "gramacy": Problem(Gramacy()),
    "keane_bump": Problem(KeaneBumpFunction(2)),
    "branin_currin": Problem(test_functions.BraninCurrin(), noise_std=(15.19, 0.63)),
    "vehicle_safety": Problem(test_functions.VehicleSafety()),
}


def propose_with_vacua(problem, X, Y, seed):
    """Return the next rows after a default fit. The reference point bounds the objectives."""
    frame = pd.DataFrame(X).add_prefix("x")
    space = dict(zip(frame, map(tuple, problem.function.bounds.T.tolist()), strict=True))
    for name in frame.columns[list(problem.categorical_columns)]:
        frame[name] = frame[name].astype(int).astype("category")
        space[name] = list(range(int(space[name][1]) + 1))

    outcomes = pd.DataFrame(Y).add_prefix("y")
    objectives, slacks = np.split(outcomes.columns.to_numpy(), [problem.objective_count])
    constraints = dict.fromkeys(slacks, (0, None))
    if problem.objective_count > 1:
        for name, limit in zip(objectives, problem.function.ref_point.tolist(), strict=True):
            constraints[name] = (None, limit)
    model = KernelLearningRegressor(random_state=seed, n_jobs=1).fit(frame, outcomes)
    goal = dict.fromkeys(objectives, "min")
    return model.propose(space, BATCH_SIZE, goal, constraints=constraints).to_numpy(float)


def propose_with_botorch(problem, X, Y, seed):
    """Return the next rows by qLogNEI or qLogNEHVI, with the default models."""
    torch.manual_seed(seed)
    X, Y = torch.tensor(X), -torch.tensor(Y)
    bounds, categorical_columns = problem.function.bounds, list(problem.categorical_columns)
    numeric_columns = [j for j in range(X.shape[1]) if j not in categorical_columns]
    scaling = Normalize(X.shape[1], indices=numeric_columns, bounds=bounds[:, numeric_columns])
    if categorical_columns:
        model = MixedSingleTaskGP(X, Y, categorical_columns, input_transform=scaling)
    else:
        model = SingleTaskGP(X, Y, input_transform=scaling)
    fit_gpytorch_mll(ExactMarginalLogLikelihood(model.likelihood, model))

    sampler = SobolQMCNormalSampler(torch.Size([128]))
    if problem.objective_count > 1:
        reference_point = -problem.function.ref_point
        acquisition = qLogNoisyExpectedHypervolumeImprovement(
            model, reference_point, X, sampler, prune_baseline=True
        )
    else:
        objective = GenericMCObjective(lambda samples, X: samples[..., 0])
        constraints = [lambda samples, j=j: samples[..., j] for j in range(1, Y.shape[1])]
        acquisition = qLogNoisyExpectedImprovement(
            model, X, sampler, objective=objective, constraints=constraints or None
        )

    options = {"q": BATCH_SIZE, "num_restarts": 10, "raw_samples": 512, "sequential": True}
    if categorical_columns:
        levels = {j: list(range(int(bounds[1, j]) + 1)) for j in categorical_columns}
        rows, _ = optimize_acqf_mixed_alternating(acquisition, bounds, cat_dims=levels, **options)
    else:
        rows, _ = optimize_acqf(acquisition, bounds, options={"maxiter": 200}, **options)
    return rows.detach().numpy()


METHODS = {"vacua": propose_with_vacua, "botorch": propose_with_botorch}


def sample_initial_rows(problem, seed):
    """Return scrambled Sobol points within the bounds, with whole numbers for categories."""
    lower, upper = problem.function.bounds.numpy()
    is_categorical = np.isin(np.arange(len(lower)), problem.categorical_columns)
    points = stats.qmc.Sobol(len(lower), rng=seed).random(16)[:INITIAL_ROW_COUNT]
    X = lower + points * (upper + is_categorical - lower)
    return np.where(is_categorical, np.floor(X), X)


def compute_regret(problem, X):
    """Return the regret of the rows `X`, which is infinite if none is feasible."""
    function = problem.function
    objectives, slacks = np.hsplit(problem.evaluate_outcomes(X), [problem.objective_count])
    objectives = objectives[(slacks >= 0).all(axis=1)]
    if problem.objective_count == 1:
        return float(objectives.min(initial=np.inf) - function.optimal_value)
    partitioning = DominatedPartitioning(-function.ref_point, -torch.tensor(objectives))
    return function.max_hv - partitioning.compute_hypervolume().item()


def run_optimization(problem, propose_rows, seed):
    """Return the final regret of `propose_rows` on the `problem`, and its CPU seconds."""
    X = sample_initial_rows(problem, seed)
    total_seconds = 0.0
    for _ in range(BATCH_COUNT):
        Y = problem.evaluate_outcomes(X)
        # One seed gives each row the same noise in every batch, and for both methods.
        Y = Y + problem.noise_std * np.random.default_rng(seed).normal(size=Y.shape)
        rows, seconds = time_call(propose_rows, problem, X, Y, seed)
        X = np.vstack([X, rows])
        total_seconds += seconds
    return {"regret": compute_regret(problem, X), "seconds": total_seconds}


def print_summary(results):
    """Print the median regrets and times of the `results`, and the ratios between the methods."""
    medians = results.pivot_table(["regret", "seconds"], "problem", "method", "median", sort=False)
    print(medians.to_string(float_format="{:.3g}".format))
    if set(results.method) == set(METHODS):
        ratios = medians.xs("vacua", axis=1, level=1) / medians.xs("botorch", axis=1, level=1)
        ratios.loc["geometric mean"] = stats.gmean(ratios)
        print(ratios.rename_axis("vacua / botorch").to_string(float_format="{:.3g}".format))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--problems", nargs="+", choices=PROBLEMS, default=list(PROBLEMS))
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=list(METHODS))
    parser.add_argument("--seeds", type=int, default=10)
    options = parser.parse_args()
    options.directory.mkdir(parents=True, exist_ok=True)
    torch.set_num_threads(1)
    warnings.filterwarnings("ignore", module="botorch|gpytorch|linear_operator")

    results = []
    for seed in range(options.seeds):
        for problem in options.problems:
            for method in options.methods:
                path = options.directory / f"{problem}-{method}-{seed}.json"
                if not path.exists():
                    with threadpool_limits(1):
                        result = run_optimization(PROBLEMS[problem], METHODS[method], seed)
                    path.write_text(json.dumps(result))
                results.append(
                    {"problem": problem, "method": method} | json.loads(path.read_text())
                )
    print_summary(pd.DataFrame(results))


if __name__ == "__main__":
    main()
