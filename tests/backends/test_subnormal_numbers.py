"""The Cholesky factor of a fine-scale kernel has no subnormal entries, which are slow."""

import numpy as np
import pytest

from vacua import backends


@pytest.mark.parametrize(("dtype", "correlation"), [(np.float32, 1e-2), (np.float64, 1e-16)])
def test_decaying_fill_in_is_flushed_to_zero(dtype, correlation):
    # The corner entry of a cyclic matrix fills its last row with the powers of `correlation`.
    neighbors = np.roll(np.eye(40), 1, axis=0)
    A = np.eye(40) + correlation * (neighbors + neighbors.T)
    factor = np.tril(backends.compute_cholesky(np.array(A, dtype, order="F")))
    assert (factor[factor != 0] ** 2 >= np.finfo(dtype).smallest_normal).all()
    np.testing.assert_allclose(factor, np.linalg.cholesky(A), rtol=1e-5, atol=1e-18)
