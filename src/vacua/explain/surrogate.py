"""A small surrogate that approximates an ensemble on the rows that permutation paths visit."""

from dataclasses import replace

import numpy as np
from scipy import linalg

from vacua import backends
from vacua.backends import Points
from vacua.ensemble.ensemble import Ensemble
from vacua.ensemble.member import Member
from vacua.explain.permutation_paths import ScoreTerm
from vacua.solvers import Expansion, Posterior

# The number of centers for each component is a multiple of the first, between the other two.
_CENTER_COUNT_STEP = 32
_MIN_CENTER_COUNT = 128
_MAX_CENTER_COUNT = 512
_TARGET_SPEEDUP = 24
_MIN_SPEEDUP = 3
_ROWS_PER_COEFFICIENT = 6
_RIDGE = 1e-5  # on the kernel's own norm


def fit_surrogate(ensemble: Ensemble, background_rows: np.ndarray) -> list[ScoreTerm] | None:
    """Fit a cheaper sum of kernels to the scores of `ensemble`.

    The members that share their targets and their likelihood become one term. It has the link and
    the components of the heaviest, each with separate coefficients. Its centers and training rows
    mix the columns of two of the standardized `background_rows`.

    Returns:
        The surrogate's terms, or None if it would not be at least three times as fast.
    """
    groups: dict[tuple[int, str], list[Member]] = {}
    for member in sorted(ensemble.members, key=lambda member: -member.weight):
        groups.setdefault((member.target_indices[0], member.likelihood.name), []).append(member)
    templates = [members[0] for members in groups.values()]
    component_counts = [len(template.kernel.components) for template in templates]
    evaluation_count = sum(
        member.expansion.evaluations_per_query * len(member.kernel.components)
        for member in ensemble.members
    )
    break_even_count = evaluation_count / sum(component_counts)
    step_count = round(break_even_count / _TARGET_SPEEDUP / _CENTER_COUNT_STEP)
    center_count = min(max(_CENTER_COUNT_STEP * step_count, _MIN_CENTER_COUNT), _MAX_CENTER_COUNT)
    if break_even_count < _MIN_SPEEDUP * center_count:
        return None

    row_count = _ROWS_PER_COEFFICIENT * center_count * max(*component_counts, 2)
    X = _sample_hybrid_rows(ensemble, background_rows, row_count)
    terms = []
    for template, members in zip(templates, groups.values(), strict=True):
        weights = [member.weight + 1e-300 for member in members]
        latent = [
            member.posterior.predict_mean(X) + member.posterior.intercept for member in members
        ]
        y = np.average(latent, axis=0, weights=weights) - template.posterior.intercept
        posteriors = _fit_components(template, X, y, center_count)
        terms.append(
            ScoreTerm(posteriors, sum(weights), template.target_indices, template.convert_means)
        )
    return terms


def _sample_hybrid_rows(ensemble: Ensemble, rows: np.ndarray, count: int) -> np.ndarray:
    """Return `count` rows that each take a random subset of columns from one of two `rows`."""
    rng = np.random.default_rng(0)
    is_from_first = rng.random((count, len(ensemble.encoder.columns))) < rng.random((count, 1))
    first_rows, second_rows = rows[rng.integers(len(rows), size=(2, count))]
    feature_mask = is_from_first[:, ensemble.dataset.sample.source_columns]
    return np.where(feature_mask, first_rows, second_rows)


def _fit_components(
    template: Member, X: np.ndarray, y: np.ndarray, center_count: int
) -> list[Posterior]:
    """Return a mean for each component, fitted jointly with the first rows of `X` as centers."""
    kernel = template.kernel
    centers = X[:center_count]
    gram_blocks = []
    for component in kernel.components:
        row_points = Points.from_components([component], X)
        center_points = Points.from_components([component], centers)
        gram_blocks.append(backends.compute_gram(row_points, center_points))
    K = np.hstack(gram_blocks)

    center_grams = np.split(K[:center_count], len(kernel.components), axis=1)
    normal_matrix = K.T @ K
    normal_matrix += _RIDGE * kernel.variance * linalg.block_diag(*center_grams)
    normal_matrix[np.diag_indices_from(normal_matrix)] += 1e-12 * normal_matrix.diagonal().max()
    alpha = linalg.cho_solve(linalg.cho_factor(normal_matrix), K.T @ (y - kernel.mean(X)))

    center_rows = replace(
        template.sample, X=centers, y=y[:center_count], weights=np.ones(center_count), groups=None
    )
    posteriors = []
    for index, component_alpha in enumerate(np.split(alpha, len(kernel.components))):
        hyperparameters = template.hyperparameters.replace_kernel(
            components=(kernel.components[index],),
            trend=kernel.trend if index == 0 else None,  # the sum must contain it once
        )
        expansion = Expansion(np.arange(center_count), component_alpha)
        posteriors.append(Posterior(hyperparameters, center_rows, expansion, template.solver))
    return posteriors
