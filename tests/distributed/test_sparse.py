"""Prediction on a sparse matrix, which is made dense a few rows at a time."""

import numpy as np
from scipy import sparse

from vacua import KernelLearningRegressor


def test_sparse_rows_are_made_dense_in_partitions(monkeypatch):
    X = sparse.random_array((40, 5), density=0.5, rng=0)
    model = KernelLearningRegressor(metric="scalar").fit(X, X.sum(axis=1))
    expected = model.predict(X.toarray(), return_std=True)
    dense_row_counts = []
    to_array = sparse.csr_array.toarray

    def record_dense_rows(matrix):
        dense_row_counts.append(matrix.shape[0])
        return to_array(matrix)

    monkeypatch.setattr("vacua.distributed.partitions._DENSE_PARTITION_CELLS", 50)
    monkeypatch.setattr(sparse.csr_array, "toarray", record_dense_rows)
    np.testing.assert_allclose(model.predict(X, return_std=True), expected, atol=1e-9)
    assert sum(dense_row_counts) == 40
    assert max(dense_row_counts) <= 11
