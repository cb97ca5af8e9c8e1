"""The buffers and compiled calls that take one batch from its row indices to its gradients."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from vacua.backends.batch_step import BatchObjective, BatchStep
from vacua.backends.training_steps import (
    JITTER_INDEX,
    NOISE_INDEX,
    SampleArrays,
    attach_batch_loops,
)
from vacua.backends.transforms import BatchTransform
from vacua.kernels import Component
from vacua.learning.sample import TrainingSample


class BatchGradients(NamedTuple):
    """A batch's loss, and its gradients.

    Attributes:
        loss: The value of the objective.
        log_weights: The gradient with respect to each component's log weight.
        log_noise: The derivative with respect to the log of the noise variance.
        log_jitter: The derivative with respect to the log of the jitter variance.
        component_arrays: The gradients with respect to the components' scales, projections and
            warp values, in the layout of `allocate_gradients`. The next step overwrites them.
    """

    loss: float
    log_weights: np.ndarray
    log_noise: float
    log_jitter: float
    component_arrays: np.ndarray


class BatchWorkspace:
    """Reusable memory for evaluating an objective and its gradients on batches of one size.

    Call `load_batch`, pass `step` to `run_steps`, and then call `get_gradients`.

    Args:
        sample: The rows from which batches are gathered.
        components: The kernel's components, whose arrays may change in place between steps.
        sources: For each component, its inputs and their positions on its warp's knots, as
            `BatchTransform` takes them.
        objective: The objective.
        pools_targets: Whether the targets share one sum of squares.
        batch_size: The number of rows in a batch.
        dtype: The precision of the Gram matrix and its factorization.
    """

    def __init__(
        self,
        sample: TrainingSample,
        components: Sequence[Component],
        sources: Sequence[tuple[np.ndarray, np.ndarray]],
        objective: BatchObjective,
        pools_targets: bool,
        batch_size: int,
        dtype: DTypeLike,
    ) -> None:
        transform = BatchTransform(components, sources, batch_size, dtype)
        target_count = sample.y.shape[1]
        self.step = BatchStep(
            objective, pools_targets, transform.points, target_count, transform.feature_gradients
        )
        self._transform = transform
        self._ridge_variances = np.zeros(2)
        self._ridge_gradients = np.zeros(2)
        self._position_weights = np.ones(batch_size)

        sample_arrays = SampleArrays(
            weights=np.ascontiguousarray(sample.weights, float),
            y=np.ascontiguousarray(sample.y, float),
            residual_weights=np.ascontiguousarray(sample.residual_weights, float),
        )
        attach_batch_loops(
            step=self.step,
            transform=transform,
            sample=sample_arrays,
            position_weights=self._position_weights,
            ridge_variances=self._ridge_variances,
            ridge_gradients=self._ridge_gradients,
        )

    def load_batch(
        self,
        rows: np.ndarray,
        component_weights: np.ndarray,
        noise_variance: float,
        jitter_variance: float,
        position_weights: np.ndarray | float,
    ) -> None:
        """Set the inputs of the next step.

        Args:
            rows: The batch's row indices, (batch_size,).
            component_weights: The weight of each component.
            noise_variance: Row i's ridge is `noise_variance` / weights[i] + `jitter_variance`.
            jitter_variance: The part of the ridge that is equal for all rows.
            position_weights: The factor on the residual weight at each position of the batch.
        """
        self._transform.row_indices[:] = rows
        self._transform.term_weights[:] = component_weights
        self._ridge_variances[NOISE_INDEX] = noise_variance
        self._ridge_variances[JITTER_INDEX] = jitter_variance
        self._position_weights[:] = position_weights

    def get_gradients(self) -> BatchGradients:
        """Return the loss and the gradients of the last step."""
        return BatchGradients(
            loss=self.step.loss.item(),
            log_weights=self.step.term_sums / 2,
            log_noise=self._ridge_gradients.item(NOISE_INDEX),
            log_jitter=self._ridge_gradients.item(JITTER_INDEX),
            component_arrays=self._transform.parameter_gradients,
        )
