"""Embedding vectors that replace category codes before a kernel component reads them."""

from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class CategoryEmbedding:
    """Lookup tables from category codes to the coordinates of learned vectors.

    Code 0 stands for an unseen category, as does any code past the end of the tables.

    Attributes:
        columns: Indices of the columns that receive a coordinate, (m,).
        source_columns: For each of `columns`, the index of the column that holds the code, (m,).
        tables: For each of `columns`, the coordinate of every code, (m, codes).
    """

    columns: np.ndarray
    source_columns: np.ndarray
    tables: np.ndarray

    def __call__(self, X: np.ndarray) -> np.ndarray:
        """Return a copy of `X`, (n, d), with the embedding coordinates written to `columns`."""
        codes = X[:, self.source_columns].astype(int)
        codes[codes >= self.tables.shape[1]] = 0
        embedded = X.copy()
        embedded[:, self.columns] = self.tables[np.arange(len(self.columns)), codes]
        return embedded
