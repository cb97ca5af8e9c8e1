"""The errors for invalid input in a table: in one row, or in its text."""

import operator
from collections.abc import Generator
from contextlib import contextmanager
from typing import Self, SupportsIndex


class RowError(ValueError):
    """A ValueError whose message is `prefix`, a space, the number `row`, and `suffix`.

    Code that passes on a subset of a table can catch it and raise `error.with_row(...)`, so that
    the message refers to the whole table. It can be pickled, as a worker process requires.

    Attributes:
        prefix: The text before the number, such as "y has a missing value at row".
        row: The row's index in an array or a frame, or its spreadsheet row number in a file.
        suffix: The text after the number, with its punctuation.
    """

    def __init__(self, prefix: str, row: SupportsIndex, suffix: str = ".") -> None:
        self.prefix = prefix
        self.row = operator.index(row)
        self.suffix = suffix
        super().__init__(prefix, self.row, suffix)  # unpickling calls __init__ with these

    def __str__(self) -> str:
        return f"{self.prefix} {self.row}{self.suffix}"

    def with_row(self, row: SupportsIndex) -> Self:
        """Return the same error for another `row`."""
        return type(self)(self.prefix, row, self.suffix)


@contextmanager
def refuse_surrogates(subject: str) -> Generator[None]:
    """Replace Arrow's error for a string with a lone surrogate by a ValueError about `subject`."""
    try:
        yield
    except UnicodeEncodeError as error:
        raise ValueError(
            f"{subject} has text with a lone surrogate, {error.object[:40]!r}, which is not valid "
            "Unicode. Read its source with the right encoding."
        ) from None
