"""Translation of row indices in errors, from a subset of a table to the whole table."""

from collections.abc import Generator
from contextlib import contextmanager

import numpy as np

from vacua.preprocessing.errors import RowError


@contextmanager
def remap_row_errors(row_indices: np.ndarray | range | None) -> Generator[None]:
    """Make a `RowError` about a subset of rows report the row's index in the whole table.

    Args:
        row_indices: The index in the whole table of each row of the subset. With None, errors
            pass unchanged.
    """
    try:
        yield
    except RowError as error:
        if row_indices is None:
            raise
        remapped_error = error.with_row(row_indices[error.row])
        raise remapped_error.with_traceback(error.__traceback__) from None
