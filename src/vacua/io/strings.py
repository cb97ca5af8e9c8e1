"""The matching of typed column names, and the formatting of names and options in messages."""

import difflib
import shlex
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Sequence

from vacua.preprocessing.spellings import normalize_key, normalize_text

_UNPRINTABLE_CATEGORIES = ("Cc", "Cs", "Cn")  # control, surrogate and unassigned
_BIDIRECTIONAL_CONTROLS = ("LRE", "RLE", "LRO", "RLO", "LRI", "RLI", "FSI")
_MAX_QUOTED_LENGTH = 60


def make_printable(text: object, max_length: int | None = None) -> str:
    """Return `text` with control characters escaped, and its middle cut to fit `max_length`."""
    escaped = "".join(map(_escape_character, str(text)))
    if max_length is None or len(escaped) <= max_length:
        return escaped
    tail_length = max_length // 3
    head_length = max_length - tail_length - 1
    return escaped[:head_length] + "…" + escaped[-tail_length:]


def _escape_character(character: str) -> str:
    if (
        unicodedata.category(character) in _UNPRINTABLE_CATEGORIES
        or unicodedata.bidirectional(character) in _BIDIRECTIONAL_CONTROLS
    ):
        return ascii(character)[1:-1]
    return character


def quote_text(text: object) -> str:
    """Return `text` in single quotes, printable and at most 60 characters long."""
    return f"'{make_printable(text, _MAX_QUOTED_LENGTH)}'"


def format_list(texts: Sequence[object], max_items: int = 6) -> str:
    """Return the first `max_items` of `texts`, quoted and joined by commas, and how many remain."""
    joined = ", ".join(map(quote_text, texts[:max_items]))
    if len(texts) > max_items:
        return f"{joined} and {len(texts) - max_items:,} more"
    return joined


def format_count(count: int, noun: str) -> str:
    """Return `count` and the singular `noun`, with a plural s unless `count` is 1."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def format_option(option: str, value: str) -> str:
    """Return the command-line `option` with its `value`, as the user would type it in a shell."""
    separator = "=" if value.startswith("-") else " "
    return f"--{option}{separator}{shlex.quote(make_printable(value, _MAX_QUOTED_LENGTH))}"


def find_column_indices(
    requested_names: Iterable[str], names: Sequence[str], table_name: str
) -> list[int]:
    """Return the index in `names` of each of the `requested_names`.

    A name matches as it is spelled if it can, and otherwise in any letter case.

    Raises:
        ValueError: If a name matches no column or several, or two match one column. The message
            starts with `table_name`.
    """
    requested_names = list(requested_names)
    indices_by_spelling: dict[str, list[int]] = defaultdict(list)
    indices_by_key: dict[str, list[int]] = defaultdict(list)
    for index, name in enumerate(names):
        indices_by_spelling[normalize_text(name)].append(index)
        indices_by_key[normalize_key(name)].append(index)
    matches = [
        indices_by_spelling.get(normalize_text(name)) or indices_by_key.get(normalize_key(name), [])
        for name in requested_names
    ]
    absent_names = [
        name for name, indices in zip(requested_names, matches, strict=True) if not indices
    ]
    if absent_names:
        unmatched_keys = indices_by_key.keys() - map(normalize_key, requested_names)
        similar_keys = difflib.get_close_matches(
            normalize_key(absent_names[0]), unmatched_keys, n=1, cutoff=0.75
        )
        if similar_keys:
            similar_name = names[indices_by_key[similar_keys[0]][0]]
            hint = f"Did you mean {quote_text(similar_name)}?"
        else:
            hint = f"Its columns are {format_list(names, 12)}."
        raise ValueError(f"{table_name} has no column {format_list(absent_names)}. {hint}")
    names_by_index: dict[int, str] = {}
    for name, indices in zip(requested_names, matches, strict=True):
        if len(indices) > 1:
            raise ValueError(
                f"{table_name} has {len(indices)} columns named {quote_text(name)}. Rename one."
            )
        first_name = names_by_index.setdefault(indices[0], name)
        if first_name != name:
            raise ValueError(
                f"{table_name} has one column for both of {format_list([first_name, name])}."
            )
    return [indices[0] for indices in matches]
