"""The initial direction of a new ridge, by multi-start projection pursuit."""

import numpy as np

_MAX_SEARCH_COLUMNS = 64
_MAX_TARGET_COMPONENTS = 4
_MAX_RANDOM_STARTS = 128
_STEPS_PER_ROUND = 3, 5, 6
_SURVIVAL_RATIO = 5  # one in this many directions advances to the next round
_CHUNK_CELLS = 2**14  # directions × rows at a time, so that the arrays stay in the CPU cache
# A step is computed for a fixed curve, which makes it too short: the curve is refitted after it.
_OVERRELAXATION = 1.6

# A curve is a combination of 1, z and the radial basis functions exp(−rate · (z − center)²).
_RBF_RATE = 1.5
_RBF_CENTERS = np.linspace(-2.4, 2.4, 9, dtype=np.float32)
# The coefficients of (1, z, z²) in each exponent.
_RBF_EXPONENTS = -_RBF_RATE * np.column_stack(
    [_RBF_CENTERS**2, -2 * _RBF_CENTERS, np.ones_like(_RBF_CENTERS)]
)


def _fit_curves(z: np.ndarray, y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Fit `y` (targets, rows) by a curve of each standardized projection in `z` (directions, rows).

    Returns:
        The residuals and the curves' derivatives in z, both of shape (directions, targets, rows).
    """
    m = len(_RBF_CENTERS)
    n = z.shape[1]
    # The rows are the m radial basis functions, 1 and z. The last holds z², for their exponents.
    workspace = np.empty((len(z), m + 3, n), z.dtype)
    workspace[:, m] = 1
    workspace[:, m + 1] = z
    workspace[:, m + 2] = z * z
    rbf = workspace[:, :m]
    np.matmul(_RBF_EXPONENTS, workspace[:, m:], out=rbf)
    np.maximum(rbf, -30, out=rbf)
    np.exp(rbf, out=rbf)
    basis = workspace[:, :-1]

    normal_matrices = (workspace @ basis.transpose(0, 2, 1))[:, :-1] + 1e-4 * n * np.eye(m + 2)
    coefficients = np.linalg.solve(normal_matrices, basis @ y.T)
    coefficients = coefficients.astype(z.dtype).transpose(0, 2, 1)
    residuals = y - coefficients @ basis

    # The derivative of a radial basis function is 2 · rate · (center − z) times its value.
    rbf_weights = 2 * _RBF_RATE * coefficients[:, :, :m]
    rbf_derivatives = rbf_weights * _RBF_CENTERS @ rbf - rbf_weights @ rbf * z[:, None]
    return residuals, rbf_derivatives + coefficients[:, :, -1:]


def _take_gradient_step(
    X: np.ndarray, y: np.ndarray, U: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Fit a curve of uᵀx for each row u of `U`, and take one gradient step in u.

    `X` has shape (columns, rows) and is whitened, so the gradient is close to the Gauss–Newton
    direction. The step size minimizes the linearized residuals. `y` has shape (targets, rows).

    Returns:
        The sum of squared residuals of each direction before the step, and the new directions.
    """
    z = U @ X
    z_std = np.sqrt(np.einsum("ij,ij->i", z, z) / X.shape[1])[:, None] + 1e-20
    U = U / z_std
    residuals, derivatives = _fit_curves(z / z_std, y)

    descent = (derivatives * residuals).sum(axis=1) @ X.T
    # The length of u does not matter, so remove the radial component.
    descent -= U * (descent * U).sum(axis=1, keepdims=True) / (U * U).sum(axis=1, keepdims=True)
    prediction_changes = derivatives * (descent @ X)[:, None]
    curvatures = np.einsum("ijk,ijk->i", prediction_changes, prediction_changes)
    step_sizes = (descent * descent).sum(axis=1) / (curvatures + 1e-20)
    squared_errors = np.einsum("ijk,ijk->i", residuals, residuals)
    return squared_errors, U + _OVERRELAXATION * step_sizes[:, None] * descent


def _select_search_subspace(X: np.ndarray, y: np.ndarray, max_nonzeros: int | None) -> np.ndarray:
    """Return a basis, one vector per row: the columns most related to `y`, and the linear trend."""
    d = X.shape[1]
    dependence = np.zeros(d)
    for features in (X, np.abs(X)):
        dependence += np.abs(y.T @ features).sum(axis=0) / (features.std(axis=0) + 1e-9)
    columns = np.argsort(-dependence)[: max_nonzeros or _MAX_SEARCH_COLUMNS]
    subspace = np.zeros((len(columns), d))
    subspace[np.arange(len(columns)), columns] = 1
    if max_nonzeros is None and len(subspace) < d:
        trend = y[:, 0] @ X
        subspace[-1] = trend / (np.linalg.norm(trend) or 1.0)
    return subspace


def _select_by_successive_halving(Z: np.ndarray, y: np.ndarray, starts: np.ndarray) -> np.ndarray:
    """Improve the directions `starts` in rounds, dropping the worst, and return the best one."""
    U = np.ascontiguousarray(starts, np.float32)
    Z_transposed = np.ascontiguousarray(Z.T, np.float32)
    y_transposed = np.ascontiguousarray(y.T, np.float32)
    for step_count in _STEPS_PER_ROUND:
        chunks = np.array_split(U, -(-len(U) * len(Z) // _CHUNK_CELLS))
        for _ in range(step_count):
            steps = [_take_gradient_step(Z_transposed, y_transposed, chunk) for chunk in chunks]
            squared_errors, chunks = zip(*steps, strict=True)
        ranking = np.argsort(np.concatenate(squared_errors))
        survivor_count = -(-len(U) // _SURVIVAL_RATIO)
        U = np.vstack(chunks)[ranking[:survivor_count]]
    return U[0]


def find_best_direction(
    X: np.ndarray, y: np.ndarray, max_nonzeros: int | None, rng: np.random.Generator
) -> np.ndarray:
    """Search for the direction u for which a curve of uᵀx fits the targets best.

    Args:
        X: The inputs, of shape (n, d).
        y: The targets, of shape (n, targets).
        max_nonzeros: The maximum number of nonzero entries of u, or None for no limit.
        rng: The generator of the random starts.

    Returns:
        u, of shape (d,), scaled so that uᵀx has unit variance.
    """
    X = X - X.mean(axis=0)
    y = y - y.mean(axis=0)
    target_axes = np.linalg.svd(y, full_matrices=False).Vh[:_MAX_TARGET_COMPONENTS]
    y = y @ target_axes.T / (y.std() or 1.0)

    subspace = _select_search_subspace(X, y, max_nonzeros)
    X_projected = X @ subspace.T
    variances, axes = np.linalg.eigh(X_projected.T @ X_projected / len(X))
    whitening = (axes / np.sqrt(variances + 1e-3 * variances[-1] + 1e-12)).T
    Z = X_projected @ whitening.T

    linear_starts = y.T @ Z
    principal_hessian_starts = np.linalg.eigh(Z.T @ (y[:, :1] * Z)).eigenvectors.T
    single_column_starts = np.linalg.inv(whitening)
    random_count = min(16 * (len(subspace) - 1), _MAX_RANDOM_STARTS)
    random_starts = rng.normal(size=(random_count, len(subspace)))
    starts = np.vstack(
        [linear_starts, principal_hessian_starts, single_column_starts, random_starts]
    )

    u = _select_by_successive_halving(Z, y, starts) @ whitening @ subspace
    if not u.any():
        return subspace[0]
    return u / ((X @ u).std() or 1.0)
