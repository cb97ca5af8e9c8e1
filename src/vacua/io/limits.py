"""Limits on the size of input files. `predict` streams, so has no limit on rows, cells or bytes."""

MAX_ROWS = 5_000_000
MAX_COLUMNS = 20_000
MAX_CELLS = 100_000_000
MAX_BYTES = 2_000_000_000  # after decompression
MAX_ROW_BYTES = 1_000_000
MAX_WORKBOOK_BYTES = 250_000_000  # after decompression
MAX_WORKBOOK_CELLS = 10_000_000
MAX_CATEGORIES = 1_000_000
MAX_CLASSES = 500


def require_within_limit(count: int, limit: int, subject: str, unit: str, remedy: str) -> None:
    """Raise a ValueError that ends with `remedy` if `subject` has a `count` of `unit` > `limit`."""
    if count > limit:
        raise ValueError(f"{subject} has more than the limit of {limit:,} {unit}. {remedy}")
