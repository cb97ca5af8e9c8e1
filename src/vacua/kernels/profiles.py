"""The radial profiles 𝒦(r) of Section 4.5, where r is a squared distance and 𝒦(0) = 1."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import NamedTuple, override

import numpy as np
import scipy  # Submodules load on first use, which keeps start-up fast.
from numpy.typing import ArrayLike


class ClosedForm(NamedTuple):
    """The function (c₀/s + c₁ + c₂s + c₃s² + c₄s³) exp(−rate·s).

    Attributes:
        uses_sqrt: Whether s = √r. Otherwise s = r.
        rate: The exponential decay rate in s.
        coefficients: c₀ to c₄.
    """

    uses_sqrt: bool
    rate: float
    coefficients: tuple[float, ...]


class Profile(ABC):
    """A radial profile 𝒦(r). To add a kernel, subclass this with `value` and `derivative`.

    Both methods take and return float64 arrays of one shape. They must be smooth for r > 0, and
    must not change after the profile's first use.
    """

    @abstractmethod
    def value(self, r: np.ndarray) -> np.ndarray:
        """Return 𝒦(r) at the squared distances `r`."""

    @abstractmethod
    def derivative(self, r: np.ndarray) -> np.ndarray:
        """Return 𝒦′(r) at the squared distances `r`, with −inf at r = 0 if it diverges there."""

    def second_derivative(self, r: np.ndarray) -> np.ndarray:
        """Return 𝒦″(r) at the squared distances `r`.

        The default is a five-point forward difference of 𝒦′, accurate to about 1e-8.
        """
        r = np.asarray(r, float)
        is_finite_at_zero = np.isfinite(self.derivative(np.zeros(1))[0])
        step = 1e-3 * np.maximum(r, 1e-3 if is_finite_at_zero else 1e-300)
        f = [self.derivative(r + k * step) for k in range(5)]
        return (-25 * f[0] + 48 * f[1] - 36 * f[2] + 16 * f[3] - 3 * f[4]) / (12 * step)

    def closed_form(self, order: int) -> ClosedForm | None:
        """Return the derivative of this `order` as a formula that compiled code evaluates directly.

        The default is None, for which compiled code interpolates a table of the derivative. It does
        so for any formula too, except a constant times exp(−rate·r), or one in √r with a rate of 1.
        """
        return None

    def __call__(self, r: ArrayLike, order: int = 0) -> np.ndarray:
        """Return 𝒦 at the squared distances `r`, or its derivative if `order` is 1 or 2."""
        methods = (self.value, self.derivative, self.second_derivative)
        return methods[order](np.asarray(r, float))


def _require_positive(name: str, value: float | np.ndarray) -> None:
    if not np.all(np.isfinite(value) & (np.asarray(value) > 0)):
        raise ValueError(f"{name} must be positive and finite, not {value!r}.")


@dataclass(frozen=True)
class Gaussian(Profile):
    """The Gaussian (RBF) profile 𝒦(r) = exp(−βr), with β = `beta` > 0 (Example 4.14)."""

    beta: float = 1.0

    def __post_init__(self) -> None:
        _require_positive("beta", self.beta)

    @override
    def value(self, r: np.ndarray) -> np.ndarray:
        return np.exp(-self.beta * r)

    @override
    def derivative(self, r: np.ndarray) -> np.ndarray:
        return -self.beta * self.value(r)

    @override
    def second_derivative(self, r: np.ndarray) -> np.ndarray:
        return self.beta**2 * self.value(r)

    @override
    def closed_form(self, order: int) -> ClosedForm:
        factor = (-self.beta) ** order
        return ClosedForm(uses_sqrt=False, rate=self.beta, coefficients=(0, factor, 0, 0, 0))


@dataclass(frozen=True)
class RationalQuadratic(Profile):
    """The profile 𝒦(r) = (1 + r)^(−α), with α = `alpha` > 0 (Example 4.15)."""

    alpha: float = 1.0

    def __post_init__(self) -> None:
        _require_positive("alpha", self.alpha)

    @override
    def value(self, r: np.ndarray) -> np.ndarray:
        return np.exp(-self.alpha * np.log1p(r))

    @override
    def derivative(self, r: np.ndarray) -> np.ndarray:
        return -self.alpha * self.value(r) / (1 + r)

    @override
    def second_derivative(self, r: np.ndarray) -> np.ndarray:
        return -(self.alpha + 1) * self.derivative(r) / (1 + r)


@dataclass(frozen=True)
class GaussianMixture(Profile):
    """The profile 𝒦(r) = Σ wₖ exp(−βₖr): equation (37) with a finitely supported measure ν.

    Attributes:
        weights: The positive weights wₖ, which are normalized to sum to 1 on evaluation.
        betas: The positive decay rates βₖ, one for each weight.
    """

    weights: tuple[float, ...]
    betas: tuple[float, ...]

    def __post_init__(self) -> None:
        weights = np.asarray(self.weights, float)
        betas = np.asarray(self.betas, float)
        if weights.ndim != 1 or weights.shape != betas.shape or not weights.size:
            raise ValueError(
                "weights and betas must be nonempty 1-D sequences of equal length, "
                f"not of shapes {weights.shape} and {betas.shape}."
            )
        _require_positive("weights", weights)
        _require_positive("betas", betas)
        object.__setattr__(self, "weights", tuple(weights.tolist()))
        object.__setattr__(self, "betas", tuple(betas.tolist()))

    def _compute_derivative(self, r: np.ndarray, order: int) -> np.ndarray:
        total = np.zeros(np.shape(r))
        for weight, beta in zip(self.weights, self.betas, strict=True):
            total += weight * (-beta) ** order * np.exp(-beta * r)
        return total / sum(self.weights)

    @override
    def value(self, r: np.ndarray) -> np.ndarray:
        return self._compute_derivative(r, 0)

    @override
    def derivative(self, r: np.ndarray) -> np.ndarray:
        return self._compute_derivative(r, 1)

    @override
    def second_derivative(self, r: np.ndarray) -> np.ndarray:
        return self._compute_derivative(r, 2)


# For half-integer ν, 2^(1−ν) s^ν BesselK_ν(s) / √π is a `ClosedForm` with these coefficients.
_HALF_INTEGER_COEFFICIENTS: dict[float, tuple[float, ...]] = {
    -0.5: (2, 0, 0, 0, 0),
    0.5: (0, 1, 0, 0, 0),
    1.5: (0, 1 / 2, 1 / 2, 0, 0),
    2.5: (0, 3 / 4, 3 / 4, 1 / 4, 0),
    3.5: (0, 15 / 8, 15 / 8, 6 / 8, 1 / 8),
}


@dataclass(frozen=True)
class Sobolev(Profile):
    """The profile 𝒦(r) = 2^(1−γ) s^γ BesselK_γ(s) / Γ(γ), with s = √r (Example 4.16).

    This is the Matérn kernel of smoothness γ = `gamma` > 0, and γ = ½ is the Laplace kernel
    exp(−s). Derivatives of order γ and above diverge at r = 0.
    """

    gamma: float = 1.5

    def __post_init__(self) -> None:
        _require_positive("gamma", self.gamma)

    def _compute_derivative(self, r: np.ndarray, order: int) -> np.ndarray:
        """Return (−¼)^order · 2^(1−ν) s^ν BesselK_ν(s) / Γ(γ), with ν = γ − order."""
        nu = self.gamma - order
        s = np.minimum(np.sqrt(r), 1e8)
        if nu > 0:
            return (-0.25) ** order / scipy.special.poch(nu, order) * _compute_matern(nu, s)
        with np.errstate(all="ignore"):
            magnitude = (
                2 * (s / 2) ** nu * scipy.special.kv(nu, s) / scipy.special.gamma(self.gamma)
            )
        return (-0.25) ** order * np.where(s > 0, magnitude, np.inf)

    @override
    def value(self, r: np.ndarray) -> np.ndarray:
        return self._compute_derivative(r, 0)

    @override
    def derivative(self, r: np.ndarray) -> np.ndarray:
        return self._compute_derivative(r, 1)

    @override
    def second_derivative(self, r: np.ndarray) -> np.ndarray:
        return self._compute_derivative(r, 2)

    @override
    def closed_form(self, order: int) -> ClosedForm | None:
        nu = self.gamma - order
        if nu not in _HALF_INTEGER_COEFFICIENTS:
            return None
        factor = (-0.25) ** order * math.sqrt(math.pi) / math.gamma(self.gamma)
        coefficients = tuple(factor * coefficient for coefficient in _HALF_INTEGER_COEFFICIENTS[nu])
        return ClosedForm(uses_sqrt=True, rate=1.0, coefficients=coefficients)


def _compute_matern(nu: float, s: np.ndarray) -> np.ndarray:
    """Return m_ν(s) = 2^(1−ν) s^ν BesselK_ν(s) / Γ(ν) for any ν > 0.

    BesselK overflows at large ν, so this starts from ν ≤ 2 and applies the recurrence
    m_(ν+1) = m_ν + s² m_(ν−1) / (4ν(ν−1)).
    """
    step_count = max(math.ceil(nu) - 2, 0)
    if not step_count:
        return _compute_low_order_matern(nu, s)
    previous = _compute_low_order_matern(nu - step_count - 1, s)
    current = _compute_low_order_matern(nu - step_count, s)
    for order in nu - np.arange(step_count, 0, -1):
        previous, current = current, current + s**2 * previous / (4 * order * (order - 1))
    return current


def _compute_low_order_matern(nu: float, s: np.ndarray) -> np.ndarray:
    """Return m_ν(s) from its definition, for 0 < ν ≤ 2."""
    with np.errstate(all="ignore"):
        values = 2 * (s / 2) ** nu * scipy.special.kv(nu, s) / scipy.special.gamma(nu)
    return np.where(s > 1e-140, values, 1.0)
