"""The projection pursuit regressor: a sum of ridge functions, each along a learned direction."""

from collections.abc import Iterator
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np

from vacua.additive.ridges import RidgeTrainer, evaluate_centered_curve
from vacua.ensemble.dataset import Dataset
from vacua.estimators.parallelism import apply_n_jobs
from vacua.estimators.regressor import KernelLearningRegressor
from vacua.kernels import Component, Profile, Sobolev
from vacua.learning.sample import KernelFamily, TrainingContext
from vacua.preprocessing.encoder import Encoder
from vacua.problem.validation import check_finite_array, check_profile
from vacua.solvers import Hyperparameters

MAX_RIDGES = 50
_MAX_CENTERING_ROWS = 10_000  # a mean over the training rows uses this many, in random order
_DEFAULT_CURVE_POINTS = 200


class Curves(NamedTuple):
    """The ridge functions, evaluated at some points.

    Attributes:
        z: The projections at which each curve is evaluated, of shape (points, ridges).
        values: The curves' values at `z`, of the same shape. Several targets add a last axis.
    """

    z: np.ndarray
    values: np.ndarray


class RidgeFunctionRegressor(KernelLearningRegressor):
    """F(x) = intercept + Σ g_i(u_iᵀx), from the kernel Σ η_i 𝒦((u_iᵀx − u_iᵀx′)²).

    The u_i are the rows of `components_`. `transform` returns the u_iᵀx, and `curves` the g_i.

    Args:
        n_ridges: The number of ridges, up to 50. By default it is selected, from 0 to 12.
        kernel: The profile 𝒦. By default `Sobolev(2.5)`.
        lam: The paper's λ, for a kernel scaled to k(x, x) = 1. By default it is learned.
        solver: "auto", or a key of `vacua.solvers.SOLVERS`.
        time_budget: The time in seconds after which learning stops. It excludes the final solve.
        random_state: The seed of all random draws. None draws it from NumPy's global state.
        n_jobs: The maximum number of threads. None and -1 mean all cores, and -2 all but one.
    """

    _allows_approximate_updates = False  # `curves` reads one expansion, without local corrections

    def __init__(
        self,
        n_ridges: int | None = None,
        kernel: Profile | None = None,
        lam: float | None = None,
        solver: str = "auto",
        time_budget: float | None = None,
        random_state: Any = 0,
        n_jobs: int | None = None,
    ) -> None:
        self.n_ridges = n_ridges
        self.kernel = kernel
        self.lam = lam
        self.solver = solver
        self.time_budget = time_budget
        self.random_state = random_state
        self.n_jobs = n_jobs

    @property
    def components_(self) -> np.ndarray:
        """The ridges' directions, most important first: unit rows over the encoded columns."""
        return np.vstack([part.directions for part in self.parts_])

    @property
    @apply_n_jobs
    def intercept_(self) -> Any:
        """The mean prediction on the training rows, over which each curve has mean zero."""
        sample = self.dataset_.sample[:_MAX_CENTERING_ROWS]
        scores = self._ensemble.predict_scores(sample.X)
        mean_score = np.average(scores, axis=0, weights=sample.weights)
        intercepts = self.dataset_.target_scaler.inverse_transform(mean_score[None])
        return self._match_target_shape(intercepts)[0]

    @apply_n_jobs
    def curves(self, z: Any = None) -> Curves:
        """Evaluate each ridge function g_i, in the target's units.

        Args:
            z: The projections, of shape (points, ridges), as `transform` returns them. By default,
                200 evenly spaced points over each ridge's range on the training rows.

        Returns:
            The named tuple (z, values). `values` has the shape (points, ridges), with a last axis
            for several targets.
        """
        dataset = self.dataset_
        ridges = self._list_ridges()
        scaler = dataset.feature_scaler
        directions = self.components_[:, scaler.active_columns] * scaler.scale
        training_z = dataset.sample.X @ directions.T
        if z is None:
            z = np.linspace(training_z.min(axis=0), training_z.max(axis=0), _DEFAULT_CURVE_POINTS)
        else:
            z = check_finite_array("z", z)
        # With no ridge, `transform` still returns one column.
        if z.ndim != 2 or z.shape[1] not in (len(ridges), max(len(ridges), 1)):
            raise ValueError(f"z must have shape (points, {len(ridges)}), not {z.shape}.")

        expansion = self._ensemble.members[0].expansion
        centering_weights = dataset.sample.weights[:_MAX_CENTERING_ROWS]
        scores = np.zeros((len(z), len(ridges), expansion.alpha.shape[1]))
        for i, (ridge, direction) in enumerate(zip(ridges, directions, strict=True)):
            scale = np.linalg.norm(ridge.U) / np.linalg.norm(direction)
            scores[:, i] = evaluate_centered_curve(
                ridge.term, expansion, scale * z[:, i], scale * training_z[:, i], centering_weights
            )
        values = scores * dataset.target_scaler.scale
        return Curves(z, values[:, :, 0] if self._has_1d_target_ else values)

    def _list_ridges(self) -> list[Component]:
        """Return the kernel's components that have a direction, in the order of `parts_`."""
        components = self._ensemble.members[0].kernel.components
        ordered_components = [components[part.source[1]] for part in self.parts_]
        return [component for component in ordered_components if component.U.any()]

    def _uses_default_families(self) -> bool:
        return False

    def _build_families(self, dataset: Dataset, encoder: Encoder) -> dict[str, KernelFamily]:
        lam = self._check_lam()
        count = self.n_ridges
        if count is not None and not (isinstance(count, Integral) and 0 < count <= MAX_RIDGES):
            raise ValueError(f"n_ridges must be None or from 1 to {MAX_RIDGES}, not {count!r}.")
        profile = Sobolev(2.5) if self.kernel is None else check_profile(self.kernel)

        def learn_kernel(context: TrainingContext) -> Iterator[Hyperparameters]:
            yield RidgeTrainer(context, profile, lam).learn_kernel(count)

        return {"given": learn_kernel}
