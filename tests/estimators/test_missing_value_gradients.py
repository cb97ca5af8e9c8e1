"""`predict_gradient` at imputed values, which can lie on a kink of the model."""

import numpy as np

from vacua import KernelLearningRegressor


def test_gradient_is_the_same_alone_and_in_a_batch():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(150, 4)) + rng.normal(size=(150, 1))
    y = np.abs(X[:, 0]) + X[:, 1] * X[:, 2]
    X[rng.random(X.shape) < 0.2] = np.nan
    # The default kernel has an L1 component, with a kink at each training value.
    model = KernelLearningRegressor().fit(X, y)
    alone = np.vstack([model.predict_gradient(row[None]) for row in X])
    np.testing.assert_allclose(model.predict_gradient(X), alone, atol=1e-6)
