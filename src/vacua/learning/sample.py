"""The inputs of kernel learning: the training rows, and the context of one member's training."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Self

import numpy as np

from vacua.kernels import Kernel
from vacua.learning.budget import Budget
from vacua.learning.config import TrainingConfig
from vacua.likelihoods import GaussianLikelihood, Likelihood
from vacua.solvers.hyperparameters import Hyperparameters


@dataclass(frozen=True)
class TrainingSample:
    """Training rows in random order. Indexing selects rows.

    Attributes:
        X: The encoded inputs, (n, d). Numeric columns are centered and of order 1.
        y: The targets, (n, targets).
        weights: The sample weights, (n,), typically 1. Row i's noise variance is proportional to
            1 / weights[i].
        source_columns: The input variable from which each column was encoded, (d,).
        groups: Each row's group index, (n,). The rows of a group are replicates, and are adjacent.
        categorical_columns: Indices of the columns that hold integer category codes, which are
            compared only for equality.
        jitter_factors: Each row's factor on the kernel's jitter in a final solve, (n,), or None.
    """

    X: np.ndarray
    y: np.ndarray
    weights: np.ndarray
    source_columns: np.ndarray
    groups: np.ndarray | None = None
    categorical_columns: np.ndarray = field(default_factory=lambda: np.zeros(0, int))
    jitter_factors: np.ndarray | None = None

    def __len__(self) -> int:
        return len(self.X)

    def __getitem__(self, rows: np.ndarray | slice) -> Self:
        return type(self)(
            X=self.X[rows],
            y=self.y[rows],
            weights=self.weights[rows],
            source_columns=self.source_columns,
            groups=None if self.groups is None else self.groups[rows],
            categorical_columns=self.categorical_columns,
            jitter_factors=None if self.jitter_factors is None else self.jitter_factors[rows],
        )

    def replace_targets(self, y: np.ndarray, weights: np.ndarray) -> Self:
        """Return the same inputs with these targets `y` and `weights`."""
        return replace(self, y=y, weights=weights)

    def subtract_trend(self, kernel: Kernel) -> Self:
        """Return the sample with the trend of `kernel`, if it has one, subtracted from y."""
        return replace(self, y=self.y - kernel.trend(self.X)) if kernel.trend else self

    @property
    def numeric_mask(self) -> np.ndarray:
        """A new boolean array, (d,), that is False for the categorical columns."""
        return np.bincount(self.categorical_columns, minlength=len(self.source_columns)) == 0

    @property
    def numeric_X(self) -> np.ndarray:
        """X with its categorical columns set to 0."""
        return self.X * self.numeric_mask if len(self.categorical_columns) else self.X

    @property
    def effective_target_count(self) -> float:
        """The assumed number of independent targets: √targets, as most are correlated."""
        return float(self.y.shape[1] ** 0.5)

    @cached_property
    def residual_weights(self) -> np.ndarray:
        """√weights, (n,), capped at 3 so that no single row dominates the objective."""
        return np.sqrt(np.minimum(self.weights, 9))

    @cached_property
    def sparsity(self) -> np.ndarray:
        """The centered log ratio of mean absolute value to standard deviation, (d,).

        It is negative for a mostly constant column, whose rare values standardization inflates.
        Before centering, it is 0 for the columns of a variable that has several.
        """
        X = self[:5000].numeric_X
        ratios = np.abs(X).mean(axis=0) / (X.std(axis=0) + 1e-12)
        is_only_column = np.bincount(self.source_columns)[self.source_columns] == 1
        log_ratios = np.where(is_only_column, np.log(ratios.clip(0.03, 1)), 0.0)
        return log_ratios - log_ratios.mean()


@dataclass(frozen=True)
class TrainingContext:
    """Everything that a kernel family needs to learn the kernel of one member.

    Attributes:
        sample: The rows to learn from.
        rng: The member's source of randomness.
        total_weight: The sum of the sample weights of the rows in the final solve.
        min_jitter: The smallest noise variance that the solver accepts, as a fraction of k(x, x).
        budget: The time limit and the progress reporting.
        config: The switches and schedules.
        likelihood: The observation model, whose noise variance is to be learned.
        member_count: The number of members of this family.
        fine_scales: Pairs of a column index and a short length scale that a scan detected in it.
        reference_metric: The name of the first component of this family's first member.
    """

    sample: TrainingSample
    rng: np.random.Generator
    total_weight: float
    min_jitter: float
    budget: Budget
    config: TrainingConfig
    likelihood: Likelihood = field(default_factory=GaussianLikelihood)
    member_count: int = 1
    fine_scales: tuple[tuple[int, float], ...] = ()
    reference_metric: str | None = None


# A generator of successively better fits. It may yield a cheap initial fit first, so that the
# caller can abandon a family that is not competitive.
type KernelFamily = Callable[[TrainingContext], Iterator[Hyperparameters]]
