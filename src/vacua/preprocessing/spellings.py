"""The spellings of one name, one category or a missing value. `vacua --help` imports this too."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

# The lowercase spellings of a missing value.
MISSING_SPELLINGS = frozenset(
    {"", "na", "n/a", "n.a.", "n.a", "nan", "nat", "<na>", "null", "\\n", "missing", "(blank)"}
    | {"?", ".", "-", "--", "---", "–", "—"}
    | {"#n/a", "#na", "#div/0!", "#value!", "#ref!", "#name?", "#num!", "#null!"}
)
# The last three are missing values among numbers or dates, but categories in a text column.
MISSING_NUMBER_SPELLINGS = MISSING_SPELLINGS | {"none", "nil", "unknown"}
# In a text column these are sodium and two names. No program writes a missing value in this case.
NON_MISSING_SPELLINGS = frozenset({"Na", "Nan", "Nat", "nat", "NAT"})
_MINUS_SIGNS = frozenset({"-", "--", "---"})  # grades, not missing values, in a column that has +

_QUOTED_AFTER_SPACE = re.compile(r'^ +"([^"]*)" *$')
_FORMULA_ESCAPE = re.compile(r"^'(?=[=+\-@])")
_INTEGER_WITH_POINT = re.compile(r"^(-?\d+)\.0+$")
_ALTERNATING_CASE = re.compile(r"[a-z][A-Z][a-zA-Z]*[a-z][A-Z]")


def normalize_text(text: str) -> str:
    """Return `text` in NFC with single spaces, without the escape that `write_table` adds."""
    if text.isascii() and text.isalnum():
        return text
    if '"' in text:
        text = _QUOTED_AFTER_SPACE.sub(r"\1", text)
    text = text.replace("\0", "").replace("\ufeff", "")
    text = " ".join(unicodedata.normalize("NFC", text).split())
    return text[1:] if _FORMULA_ESCAPE.match(text) else text


def normalize_key(text: str) -> str:
    """Return the key that `text` shares with every other spelling of its name or category."""
    key = normalize_text(text).casefold()
    return _INTEGER_WITH_POINT.sub(r"\1", key) if key.endswith("0") else key


def sort_categories(labels: Iterable[str]) -> tuple[str, ...]:
    """Return the distinct `labels` in alphabetical order, whatever their case."""
    return tuple(sorted(sorted(set(labels)), key=str.casefold))


def count_spellings(
    texts: Sequence[str], counts: list[int], stated_missing: Sequence[str], literals: Sequence[str]
) -> Counter[str]:
    """Return the total of `counts` for each of `texts` when normalized, without missing values.

    `stated_missing` adds spellings of a missing value, and `literals` exempts some of the defaults.
    """
    totals: Counter[str] = Counter()
    for text, count in zip(texts, counts, strict=True):
        totals[normalize_text(text)] += count
    exempt_texts = NON_MISSING_SPELLINGS.union(literals, _MINUS_SIGNS if "+" in totals else ())
    stated_keys = set(map(normalize_key, stated_missing))
    for text in list(totals):
        is_default = text.casefold() in MISSING_SPELLINGS and text not in exempt_texts
        if is_default or (stated_keys and normalize_key(text) in stated_keys):
            del totals[text]
    return totals


def find_respellings(counts: Mapping[str, int]) -> dict[str, str]:
    """Map each text in `counts` to the most frequent one with its key, if that is another."""
    texts_by_key: dict[str, str] = {}
    respellings = {}
    for text in sorted(sorted(counts), key=counts.__getitem__, reverse=True):
        category = texts_by_key.setdefault(normalize_key(text), text)
        if category != text:
            respellings[text] = category
    return respellings


def is_case_accidental(respellings: Mapping[str, str]) -> bool:
    """Return whether the `respellings` that differ only in case are words, as Oslo and OSLO are.

    Codes such as Aa, mM or AaBbCc are not: their case may be what distinguishes them.
    """
    pairs = [pair for pair in respellings.items() if pair[0].casefold() == pair[1].casefold()]
    texts = [text for pair in pairs for text in pair]
    is_word = any(len(set(filter(str.isalpha, text.casefold()))) > 2 for text in texts)
    return not pairs or (is_word and not any(map(_ALTERNATING_CASE.search, texts)))
