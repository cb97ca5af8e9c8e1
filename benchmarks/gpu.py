"""Measure errors and times on a GPU.

    python benchmarks/gpu.py [--tables DIRECTORY] [--device cuda]

It checks the device against the CPU under each likelihood, then times Friedman's function at ten
million rows. With --tables it also compares with xRFM and GPyTorch's exact GP on protein and
kin40k, on the same device, and times flights.
"""

import argparse
import contextlib
import io
import timeit
from functools import partial
from pathlib import Path

import numpy as np
from scale import benchmark_method, make_friedman_table, run_vacua
from sklearn.metrics import log_loss, mean_tweedie_deviance
from suite import count_training_rows

import vacua
from vacua.estimators.losses import LIKELIHOODS
from vacua.kernels import Sobolev

WARM_UP_ROW_COUNT = 5000  # of the untimed fit that each method makes first


def convert_to_tensors(table, device):
    """Return the standardized X, y and X_test of `table` as float32 tensors on `device`."""
    import torch

    X_mean = table.X.mean(0)
    X_std = table.X.std(0)
    X = np.asarray((table.X - X_mean) / X_std)
    X_test = np.asarray((table.X_test - X_mean) / X_std)
    y = (table.y - table.y.mean()) / table.y.std()
    torch_device = device.removeprefix("torch-")
    return [
        torch.tensor(array, dtype=torch.float32, device=torch_device) for array in (X, y, X_test)
    ]


def run_xrfm(table, device):
    """Return xRFM's predictions for `table`, computed on `device`."""
    import xrfm

    X, y, X_test = convert_to_tensors(table, device)
    n = count_training_rows(len(X))
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
        model = xrfm.xRFM(device=X.device, random_state=0)
        model.fit(X[:n], y[:n], X[n:], y[n:])
        return np.asarray(model.predict(X_test)) * table.y.std() + table.y.mean()


def run_exact_gp(table, device):
    """Return the predictions for `table` of an ARD Matérn 3/2 GP, after 50 steps of Adam."""
    import gpytorch
    import torch

    X, y, X_test = convert_to_tensors(table, device)

    class ExactModel(gpytorch.models.ExactGP):
        def __init__(self):
            super().__init__(X, y[:, 0], gpytorch.likelihoods.GaussianLikelihood())
            matern = gpytorch.kernels.MaternKernel(1.5, ard_num_dims=X.shape[1])
            self.kernel = gpytorch.kernels.ScaleKernel(matern)

        def forward(self, x):
            return gpytorch.distributions.MultivariateNormal(x.new_zeros(len(x)), self.kernel(x))

    model = ExactModel().to(X.device)
    log_likelihood = gpytorch.mlls.ExactMarginalLogLikelihood(model.likelihood, model)
    optimizer = torch.optim.Adam(model.parameters(), 0.1)
    for _ in range(50):
        optimizer.zero_grad()
        loss = -log_likelihood(model(X), y[:, 0])
        loss.backward()
        optimizer.step()
    with torch.no_grad(), gpytorch.settings.skip_posterior_variances():
        return model.eval()(X_test).mean.cpu().numpy() * table.y.std() + table.y.mean()


def check_device(device):
    """Assert that J and its gradient on `device` agree with the CPU's, and time both."""
    table = make_friedman_table(600)
    for solver in ("cholesky", "cg"):
        cpu_problem = vacua.Problem(table.X, table.y, Sobolev(2.5), lam=0.01, solver=solver)
        problem = cpu_problem.replace(device=device)
        np.testing.assert_allclose(problem.value(1.0), cpu_problem.value(1.0), rtol=1e-8)
        np.testing.assert_allclose(problem.gradient(1.0), cpu_problem.gradient(1.0), atol=1e-8)
    print(f"J and its gradient on {device} agree with the CPU's")

    table = make_friedman_table(20_000)
    for name in ("cpu", device):
        problem = vacua.Problem(table.X, table.y, Sobolev(2.5), lam=1e-4, device=name)
        seconds = min(
            timeit.timeit(partial(problem.gradient, sigma), number=1) for sigma in (1.0, 1.1)
        )
        print(f"J and its gradient at 20,000 rows, on {name}: {seconds:.2f} s")


def compare_likelihoods(device, row_count=6000):
    """Print the test errors of default fits on the CPU and on `device`, for each kind of target."""
    rng = np.random.default_rng(0)
    X = rng.normal(size=(row_count, 6))
    f = np.sin(2 * X[:, 0]) + X[:, 1] + 0.5 * X[:, 2] * X[:, 3]
    counts = rng.poisson(np.exp(f))
    logits = 3 * X[:, :3] + rng.gumbel(size=(row_count, 3))
    targets = {
        "squared_error": f + rng.normal(size=row_count),
        "poisson": counts,
        "tweedie": rng.gamma(2 * counts, 0.5),
        "gamma": rng.gamma(4, np.exp(f) / 4),
        "two classes": logits[:, :2].argmax(axis=1),
        "three classes": logits.argmax(axis=1),
    }
    n = count_training_rows(row_count)
    for name, y in targets.items():
        for device_name in ("cpu", device):
            if name.endswith("classes"):
                model = vacua.KernelLearningClassifier(device=device_name).fit(X[:n], y[:n])
                error = log_loss(y[n:], model.predict_proba(X[n:]))
            else:
                model = vacua.KernelLearningRegressor(loss=name, device=device_name)
                predictions = model.fit(X[:n], y[:n]).predict(X[n:])
                power = getattr(LIKELIHOODS[name], "power", 0)
                error = mean_tweedie_deviance(y[n:], predictions, power=power)
            print(f"{name} on {device_name}: deviance or log loss {error:.4f}", flush=True)


def benchmark_tables(directory, device):
    """Time vacua and its peers on `device`, on the large tables in `directory`."""
    benchmark_on_device = partial(
        benchmark_method, directory=directory, warm_up_row_count=WARM_UP_ROW_COUNT, device=device
    )
    for name in ("protein", "kin40k"):
        seconds = benchmark_on_device(name, run_method=run_vacua)
        xrfm_ratio = benchmark_on_device(name, run_method=run_xrfm) / seconds
        gp_ratio = benchmark_on_device(name, run_method=run_exact_gp) / seconds
        print(f"  xRFM and the GP take {xrfm_ratio:.1f} {gp_ratio:.1f} times as long")
    benchmark_on_device("flights")
    print("As the first fit of a process, with its imports:")
    benchmark_on_device("protein", warm_up_row_count=0)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tables", type=Path, help="the directory that suite.py reads")
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--rows", type=int, default=10_000_000)
    options = parser.parse_args()
    check_device(options.device)
    compare_likelihoods(options.device)
    if options.tables:
        benchmark_tables(options.tables, options.device)
    benchmark_method(options.rows, None, warm_up_row_count=WARM_UP_ROW_COUNT, device=options.device)


if __name__ == "__main__":
    main()
