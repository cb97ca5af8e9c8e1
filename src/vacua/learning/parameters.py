"""Trainable arrays with normal priors, and their two optimizers: Adam and L-BFGS."""

from collections.abc import Callable, Sequence

import numpy as np
import scipy  # loads each submodule on first use
from numpy.typing import ArrayLike

from vacua.backends.training_steps import (
    FIRST_MOMENT_DECAY,
    SECOND_MOMENT_DECAY,
    StateRow,
    add_prior_gradient,
    update_adam,
)
from vacua.learning.config import ParameterPrior

_WARMUP_STEPS = 5

# L-BFGS measures each parameter in units of ten times its learning rate.
_LBFGS_UNIT = 10
_LBFGS_MAX_DISPLACEMENT = 15  # in those units
_LBFGS_HISTORY_SIZE = 25
_LBFGS_STALL_WINDOW = 10  # evaluations


class Parameter:
    """A trainable array with its gradient, its optimizer state and a normal prior.

    Args:
        value: The initial value.
        prior: The learning rate, and the prior's standard deviation.
        prior_mean: The prior's mean. The default is the initial value.

    Attributes:
        state: The value, the gradient, Adam's two moments, the learning rate, and the prior's
            precision and mean, stacked along a new first axis.
    """

    def __init__(
        self, value: float | np.ndarray, prior: ParameterPrior, prior_mean: float | None = None
    ) -> None:
        self.state: np.ndarray = np.zeros((StateRow.COUNT, *np.shape(value)))
        self.state[StateRow.VALUE] = value
        self.state[StateRow.LEARNING_RATE] = prior.learning_rate
        self.state[StateRow.PRIOR_PRECISION] = prior.std**-2
        self.state[StateRow.PRIOR_MEAN] = value if prior_mean is None else prior_mean

    @property
    def value(self) -> np.ndarray:
        """The current value, as a view of `state`. Assignment writes in place."""
        return self.state[StateRow.VALUE, ...]

    @value.setter
    def value(self, value: ArrayLike) -> None:
        self.state[StateRow.VALUE] = value

    @property
    def gradient(self) -> np.ndarray:
        """The objective's gradient, as a view of `state`. Assignment writes in place."""
        return self.state[StateRow.GRADIENT, ...]

    @gradient.setter
    def gradient(self, gradient: ArrayLike) -> None:
        self.state[StateRow.GRADIENT] = gradient


class ParameterVector:
    """Parameters concatenated into one buffer, so that one operation updates them all.

    Args:
        parameters: The parameters. Each one's `state` becomes a view of the shared buffer.

    Attributes:
        value: All values, flattened and concatenated.
        gradient: All gradients, in the same layout.
    """

    def __init__(self, parameters: Sequence[Parameter]) -> None:
        self._state = np.hstack([p.state.reshape(StateRow.COUNT, -1) for p in parameters])
        start = 0
        for parameter in parameters:
            stop = start + parameter.value.size
            parameter.state = self._state[:, start:stop].reshape(parameter.state.shape)
            start = stop
        self.value: np.ndarray = self._state[StateRow.VALUE]
        self.gradient: np.ndarray = self._state[StateRow.GRADIENT]

    def add_prior(self, prior_weight: float) -> float:
        """Add the gradient of `prior_weight` · (−log prior) to `gradient`, and return that term."""
        penalty = np.zeros(1)
        add_prior_gradient(self._state, float(prior_weight), penalty)
        return float(penalty[0])

    def apply_adam_step(self, rate_multiplier: float, step_number: int) -> None:
        """Update the values by one step of Adam.

        Args:
            rate_multiplier: The factor on every parameter's learning rate.
            step_number: The 1-based step number, for the linear warm-up and the bias correction.
        """
        warmup = min(step_number / _WARMUP_STEPS, 1)
        first_correction = 1 - FIRST_MOMENT_DECAY**step_number
        second_correction = (1 - SECOND_MOMENT_DECAY**step_number) ** 0.5
        update_adam(self._state, rate_multiplier * warmup * second_correction / first_correction)

    def minimize_lbfgs(
        self, evaluate_objective: Callable[[], float], max_evaluations: int, tolerance: float
    ) -> None:
        """Minimize a deterministic objective by L-BFGS-B, and keep the best values evaluated.

        Args:
            evaluate_objective: Returns the objective at the current `value`, and sets `gradient`.
            max_evaluations: The limit on calls of `evaluate_objective`, checked between iterations.
            tolerance: The search stops when ten evaluations improve the objective by less.
        """

        units = _LBFGS_UNIT * self._state[StateRow.LEARNING_RATE]
        initial_point = self.value / units
        best_point = initial_point
        best_losses = [np.inf]  # The running minimum, with one more entry per evaluation.

        def compute_loss_and_gradient(point: np.ndarray) -> tuple[float, np.ndarray]:
            nonlocal best_point
            self.value[:] = point * units
            loss = evaluate_objective()
            if loss < best_losses[-1]:
                best_point = point.copy()
                best_losses.append(loss)
            else:
                best_losses.append(best_losses[-1])
            return loss, self.gradient * units

        def stop_if_stalled(_point: np.ndarray) -> None:
            if len(best_losses) <= _LBFGS_STALL_WINDOW:
                return
            if best_losses[-1 - _LBFGS_STALL_WINDOW] - best_losses[-1] < tolerance:
                raise StopIteration

        scipy.optimize.minimize(
            compute_loss_and_gradient,
            initial_point,
            jac=True,
            method="L-BFGS-B",
            bounds=scipy.optimize.Bounds(
                initial_point - _LBFGS_MAX_DISPLACEMENT, initial_point + _LBFGS_MAX_DISPLACEMENT
            ),
            callback=stop_if_stalled,
            options={
                "maxfun": max_evaluations,
                "ftol": 0,
                "gtol": 0,
                "maxcor": _LBFGS_HISTORY_SIZE,
            },
        )
        self.value[:] = best_point * units
