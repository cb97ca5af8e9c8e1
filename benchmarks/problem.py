"""Time J and its gradient at n = 4,000 and d = 20 against PyTorch's autograd, both in float64."""

import timeit

import numpy as np
import torch

from vacua import Problem

ROW_COUNT = 4000
COLUMN_COUNT = 20
LAM = 1e-3


def evaluate_with_vacua(X, y, sigma):
    """Return J and its gradient with respect to `sigma`, from `Problem`."""
    return Problem(X, y, lam=LAM).value_and_gradient(sigma)


def evaluate_with_autograd(X, y, sigma):
    """Return J and its gradient with respect to `sigma`, by differentiating a Cholesky solve."""
    n = len(X)
    points = torch.tensor(X)
    targets = torch.tensor(y)[:, None]
    metric = torch.tensor(sigma, requires_grad=True)
    inner_products = points @ metric @ points.T
    squared_norms = inner_products.diagonal()
    gram = torch.exp(2 * inner_products - squared_norms[:, None] - squared_norms)
    factor = torch.linalg.cholesky(gram + n * LAM * torch.eye(n, dtype=torch.float64))
    value = LAM / 2 * (targets * torch.cholesky_solve(targets, factor)).sum()
    value.backward()
    return value.item(), metric.grad.numpy()


def main():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(ROW_COUNT, COLUMN_COUNT))
    y = rng.normal(size=ROW_COUNT)
    sigma = np.eye(COLUMN_COUNT) / COLUMN_COUNT

    _, actual_gradient = evaluate_with_vacua(X, y, sigma)
    _, expected_gradient = evaluate_with_autograd(X, y, sigma)
    np.testing.assert_allclose(actual_gradient, expected_gradient, atol=1e-10)

    def measure_seconds(evaluate):
        return min(timeit.repeat(lambda: evaluate(X, y, sigma), number=1, repeat=2))

    vacua_seconds = measure_seconds(evaluate_with_vacua)
    autograd_seconds = measure_seconds(evaluate_with_autograd)
    print(
        f"vacua {vacua_seconds:.2f} s, autograd {autograd_seconds:.2f} s: "
        f"{autograd_seconds / vacua_seconds:.1f} times as fast"
    )


if __name__ == "__main__":
    main()
