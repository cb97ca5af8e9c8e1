"""Partially whitened principal axes for nearly collinear columns, such as those of spectra."""

from dataclasses import replace

import numpy as np

from vacua.learning.sample import TrainingSample

_MIN_NUMERIC_COLUMNS = 8
_MAX_AXIS_COUNT = 24
# The columns are collinear if a quarter of the axes explain this fraction of the variance.
_MIN_EXPLAINED_VARIANCE = 0.999


def find_principal_axes(sample: TrainingSample) -> np.ndarray | None:
    """Return a projection, (axes, d), on the principal axes of `sample`, or None if not collinear.

    Axes of low variance often carry the signal, so each is scaled 90% of the way, in log scale, to
    the variance of the first.
    """
    X = sample[:2000].numeric_X
    if sample.numeric_mask.sum() < _MIN_NUMERIC_COLUMNS or not X.any():
        return None
    n, d = X.shape
    eigenvalues, eigenvectors = np.linalg.eigh(X @ X.T if n < d else X.T @ X)
    variances = eigenvalues[::-1] / n
    if variances[: min(n, d) // 4].sum() < _MIN_EXPLAINED_VARIANCE * variances.sum():
        return None
    selected = np.flatnonzero(variances > 1e-10 * variances[0])[:_MAX_AXIS_COUNT]
    axes = eigenvectors[:, ::-1][:, selected].T
    if n < d:
        axes = axes @ X
    axes *= sample.numeric_mask
    axes /= np.linalg.norm(axes, axis=1, keepdims=True)
    return axes / (variances[selected, None] ** 0.45 * variances[0] ** 0.05)


def project_sample(sample: TrainingSample, axes: np.ndarray) -> TrainingSample:
    """Return `sample` with one numeric variable for each row of `axes`, (axes, d), as its X."""
    return replace(
        sample,
        X=sample.X @ axes.T,
        source_columns=np.arange(len(axes)),
        categorical_columns=np.zeros(0, int),
    )
