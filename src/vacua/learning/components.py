"""Kernel components with trainable parameters, and their initializations.

A component scales its columns x, after an optional warp, to s∘x. Its features are s∘x, or
diag(t)·M·(s∘x), or both. The constructors differ in which of s, M and t are trainable.
"""

from dataclasses import dataclass, field
from typing import Self

import numpy as np

from vacua.kernels import Component, Term
from vacua.kernels.components import apply_warp
from vacua.learning import config
from vacua.learning.config import ComponentInitializer, ParameterPrior
from vacua.learning.parameters import Parameter
from vacua.learning.sample import TrainingSample
from vacua.learning.scale_parameters import ScaleParameters
from vacua.learning.warps import TrainableWarp


def _create_square_mixing(initial_value: np.ndarray, prior: ParameterPrior) -> Parameter:
    """Return M with a prior that tightens above 12 rows, because each feature sums more entries."""
    shrinkage = min(1, (12 / max(len(initial_value), 1)) ** 0.5)
    scaled_prior = ParameterPrior(prior.learning_rate * shrinkage, prior.std * shrinkage)
    return Parameter(initial_value, scaled_prior)


@dataclass
class TrainableComponent:
    """The parameters of one kernel component.

    Attributes:
        term: The profile, the distance power and the initial weight.
        input_dimension: The sample's number of columns, d.
        columns: Indices of the m columns that the component reads.
        scales: The parameters of s.
        has_diagonal: Whether the numeric columns of s∘x are features. Categorical ones always are.
        mixing: M, (rank, m), or its coordinates in `axes`. With None there is no projection.
        log_lengths: log t, (rank,). With None, t = 1.
        warp: The warp that precedes the scaling.
        axes: Fixed row vectors, (rank, m), such that M = mixing · axes.
        name: The name of the learned `Component`.
        categorical_columns: Indices of the sample's columns that hold category codes.
    """

    term: Term
    input_dimension: int
    columns: np.ndarray
    scales: ScaleParameters
    has_diagonal: bool = True
    mixing: Parameter | None = None
    log_lengths: Parameter | None = None
    warp: TrainableWarp | None = None
    axes: np.ndarray | None = None
    name: str = ""
    categorical_columns: np.ndarray = field(default_factory=lambda: np.zeros(0, int))

    def __post_init__(self) -> None:
        self.log_weight = Parameter(np.log(self.term.weight), config.WEIGHT_PRIOR)
        self._unfrozen_parameters: list[Parameter] | None = None

    @classmethod
    def create_fixed(cls, term: Term, U: np.ndarray) -> Self:
        """Return a component with the fixed projection `U`, (rank, d), and a trainable weight."""
        d = U.shape[1]
        component = cls(
            term=term,
            input_dimension=d,
            columns=np.arange(d),
            scales=ScaleParameters(np.ones(d), np.zeros(d, int), variable_prior=None),
            has_diagonal=False,
            mixing=Parameter(U, config.MIXING_PRIOR),
        )
        component.freeze_metric(freeze_global_scale=True)
        return component

    @classmethod
    def create_diagonal(
        cls,
        sample: TrainingSample,
        initializer: ComponentInitializer,
        warp: TrainableWarp | None = None,
        prior: ParameterPrior | None = config.SCALE_PRIOR,
        sparsity_coefficient: float = 0.0,
    ) -> Self:
        """Return a component with a diagonal metric.

        Args:
            sample: The rows, which determine the columns and their variables.
            initializer: The term, and the initial distance between two typical rows.
            warp: The warp, if any.
            prior: The prior of each variable's log scale. With None, all columns share one
                trainable scale. The default tightens from 100 to 200 variables, because more
                variables appear relevant by chance.
            sparsity_coefficient: The initial coefficient of `sample.sparsity` in the log scales.
        """
        d = len(sample.source_columns)
        variable_count = len(np.unique(sample.source_columns))
        if prior is config.SCALE_PRIOR:
            shrinkage = np.clip(100 / variable_count, 0.5, 1)
            prior = config.SCALE_PRIOR._replace(std=config.SCALE_PRIOR.std * shrinkage)
        scale = initializer.typical_distance / variable_count ** (1 / initializer.term.power)
        initial_scales = np.full(d, scale)
        initial_scales[sample.categorical_columns] *= config.INITIAL_CATEGORY_DISTANCE
        scales = ScaleParameters(
            initial_scales=initial_scales,
            source_columns=sample.source_columns,
            variable_prior=prior,
            sparsity=sample.sparsity,
            sparsity_coefficient=sparsity_coefficient,
        )
        return cls(
            term=initializer.term,
            input_dimension=d,
            columns=np.arange(d),
            scales=scales,
            warp=warp,
            categorical_columns=sample.categorical_columns,
        )

    @classmethod
    def create_full(
        cls,
        sample: TrainingSample,
        initializer: ComponentInitializer,
        rng: np.random.Generator,
        warp: TrainableWarp | None = None,
    ) -> Self:
        """Return a component with U = (I + A) diag(s), where the prior shrinks A toward 0.

        The prior is tighter if there is a `warp`. With more than `MAX_FULL_METRIC_COLUMNS` numeric
        columns, the metric is diagonal plus low rank, and `rng` initializes the low-rank part.
        `sample` and `initializer` are as in `create_diagonal`.
        """
        component = cls.create_diagonal(sample, initializer, warp)
        numeric_mask = sample.numeric_mask
        d = len(numeric_mask)
        if numeric_mask.sum() <= config.MAX_FULL_METRIC_COLUMNS:
            prior = config.WARPED_MIXING_PRIOR if warp else config.MIXING_PRIOR
            component.mixing = _create_square_mixing(np.eye(d)[numeric_mask], prior)
            component.has_diagonal = False
        else:
            rank = int(np.clip(2 * sample.y.shape[1], 8, 32))
            initial_mixing = 0.03 * rng.normal(size=(rank, d))
            component.mixing = Parameter(initial_mixing, config.LOW_RANK_PRIOR, prior_mean=0.0)
        return component

    @classmethod
    def create_wide(cls, sample: TrainingSample, initializer: ComponentInitializer) -> Self:
        """Return a diagonal metric plus a full metric on the leading principal axes of `sample`.

        The initial scales undo the inflation that standardization gives to the rare values of a
        sparse column. `initializer` is as in `create_diagonal`.
        """
        from sklearn.utils.extmath import randomized_svd  # It is slow to import, and rarely needed.

        component = cls.create_diagonal(
            sample, initializer, prior=config.WIDE_SCALE_PRIOR, sparsity_coefficient=1.0
        )
        scales = component.scales
        X = sample[:2000].numeric_X * np.exp(scales.log_initial_scales + sample.sparsity)
        # The diagonal part starts at a quarter of the typical distance, and t restores the rest.
        rms_norm = np.sqrt((X**2).mean(axis=0).sum())
        scales.log_initial_scales += np.log(initializer.typical_distance / 4 / rms_norm)
        rank = min(config.MAX_FULL_METRIC_COLUMNS, len(X) // 8 + 1, X.shape[1])
        _, _, component.axes = randomized_svd(X, rank, n_iter=2, random_state=0)
        component.mixing = Parameter(np.eye(rank), config.WIDE_MIXING_PRIOR)
        component.log_lengths = Parameter(np.full(rank, np.log(4)), config.WIDE_LENGTH_PRIOR)
        return component

    @classmethod
    def create_whitened(
        cls, sample: TrainingSample, initializer: ComponentInitializer, warp: TrainableWarp | None
    ) -> Self:
        """Return a component whose full metric initially whitens the columns after `warp`.

        The differences between collinear columns can carry most of the signal, and gradient descent
        from the identity reaches them slowly. If `sample` has no collinear columns, or too many
        columns for a full metric, the result is that of `create_diagonal` with `initializer`.
        """
        numeric_mask = sample.numeric_mask
        if not 0 < numeric_mask.sum() <= config.MAX_FULL_METRIC_COLUMNS:
            return cls.create_diagonal(sample, initializer, warp)
        initial_warp = warp.build_warp() if warp else None
        X = apply_warp(initial_warp, sample.X[:5000])[:, numeric_mask]
        variances, axes = np.linalg.eigh(X.T @ X / len(X))
        if variances[0] > config.MAX_COLLINEAR_EIGENVALUE:
            return cls.create_diagonal(sample, initializer, warp)

        whitening = axes / np.sqrt(variances + 0.01) @ axes.T
        whitening = whitening / (X @ whitening).std()
        initial_mixing = whitening @ np.eye(len(numeric_mask))[numeric_mask]
        component = cls.create_diagonal(sample, initializer, warp, prior=None)
        component.mixing = _create_square_mixing(initial_mixing, config.WARPED_MIXING_PRIOR)
        component.log_lengths = Parameter(np.zeros(len(initial_mixing)), config.SCALE_PRIOR)
        component.has_diagonal = False
        return component

    @classmethod
    def from_component(cls, component: Component, source_columns: np.ndarray) -> Self:
        """Return trainable parameters that start at a learned component.

        The columns that it ignores stay excluded, so the metric's rank cannot grow.

        Args:
            component: An unwarped component with either diagonal scales or a projection U.
            source_columns: The input variable from which each column was encoded, (d,).
        """
        columns = np.flatnonzero(component.reach)
        if not len(component.U):
            return cls(
                term=component.term,
                input_dimension=len(source_columns),
                columns=columns,
                scales=ScaleParameters(
                    component.scales[columns], source_columns[columns], config.WEAK_SCALE_PRIOR
                ),
                name=component.name,
                categorical_columns=component.coded,
            )
        _, lengths, directions = np.linalg.svd(component.U[:, columns], full_matrices=False)
        log_lengths = np.log(np.maximum(lengths, 1e-6 * lengths[0]))
        return cls(
            term=component.term,
            input_dimension=len(source_columns),
            columns=columns,
            scales=ScaleParameters(
                np.ones(len(columns)), source_columns[columns], variable_prior=None
            ),
            has_diagonal=False,
            mixing=Parameter(directions, config.WEAK_MIXING_PRIOR),
            log_lengths=Parameter(log_lengths, config.WEAK_SCALE_PRIOR),
            name=component.name,
        )

    def keep_columns(self, kept_columns: np.ndarray) -> None:
        """Fix the scale at 0 for every column whose sample index is not in `kept_columns`."""
        self.scales.log_initial_scales[~np.isin(self.columns, kept_columns)] = -np.inf

    def freeze_metric(self, freeze_global_scale: bool) -> None:
        """Exclude the metric's shape from training, and its scale too if `freeze_global_scale`.

        The weight stays trainable. Only the first call has an effect.
        """
        if self._unfrozen_parameters is not None:
            return
        self._unfrozen_parameters = [self.log_weight]
        if not freeze_global_scale:
            self._unfrozen_parameters.append(self.scales.log_global_scale)

    @property
    def parameters(self) -> list[Parameter]:
        """The trainable parameters."""
        if self._unfrozen_parameters is not None:
            return self._unfrozen_parameters
        parameters = [self.log_weight, *self.scales.parameters]
        if self.mixing is not None:
            parameters.append(self.mixing)
        if self.log_lengths is not None:
            parameters.append(self.log_lengths)
        if self.warp is not None:
            parameters += self.warp.parameters
        return parameters
