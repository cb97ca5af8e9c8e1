"""Custom profiles that define `closed_form`, and a check of a backend against their formulas."""

from dataclasses import dataclass
from typing import override

import numpy as np
from numpy.polynomial import Polynomial

from vacua import backends
from vacua.kernels import Profile, Term
from vacua.kernels.profiles import ClosedForm


@dataclass(frozen=True)
class PolynomialDecay(Profile):
    """The profile p(s) exp(−rate · s), with s = √r or s = r."""

    uses_sqrt: bool
    rate: float
    coefficients: tuple[float, ...]

    def _get_polynomial(self, order):
        """Return p, or the factor of the exponential in the derivative with respect to s."""
        polynomial = Polynomial(self.coefficients)
        return polynomial.deriv() - self.rate * polynomial if order else polynomial

    @override
    def value(self, r):
        s = np.sqrt(r) if self.uses_sqrt else r
        return self._get_polynomial(0)(s) * np.exp(-self.rate * s)

    @override
    def derivative(self, r):
        s = np.sqrt(r) if self.uses_sqrt else r
        derivative = self._get_polynomial(1)(s) * np.exp(-self.rate * s)
        return derivative / (2 * s) if self.uses_sqrt else derivative

    @override
    def closed_form(self, order):
        polynomial = self._get_polynomial(order).coef
        coefficients = polynomial / 2 if order and self.uses_sqrt else [0, *polynomial]
        return ClosedForm(self.uses_sqrt, self.rate, (*coefficients, 0, 0, 0, 0)[:5])


PROFILES = {
    "pole and polynomial": PolynomialDecay(True, 1.0, (1, 0.5)),
    "rate with a square root": PolynomialDecay(True, 3.0, (1, 3)),
    "polynomial without a square root": PolynomialDecay(False, 2.0, (1, -0.5)),
}


def assert_matches_dense_formula(profile):
    """Check the current backend's values and derivatives of `profile`, at r = 1 among others."""
    a, b = np.array([[0.0], [0.3], [2.5]]), np.array([[1.0], [-0.1]])
    points = [backends.Points([Term(profile, 2.0)], [z]) for z in (a, b)]
    vectors = np.array([[1.0], [-3.0]])
    for order in (0, 1):
        expected = 2 * profile((a - b.T) ** 2, order)
        gram = backends.to_host(backends.compute_gram(*points, order))
        np.testing.assert_allclose(gram, expected, atol=1e-12)
        product = backends.multiply_gram(*points, vectors, order)
        np.testing.assert_allclose(product, expected @ vectors, atol=1e-12)
