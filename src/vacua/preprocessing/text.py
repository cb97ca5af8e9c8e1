"""Features of free text: the coordinates of its TF-IDF vector, and the amount it starts with.

The TF-IDF vectors are those of scikit-learn's TfidfVectorizer(ngram_range=(1, 2), smooth_idf=False,
sublinear_tf=True). They are computed here so that prediction need not import
sklearn.feature_extraction: benchmarks/preprocessing_libraries.py measures what that saves.
"""

import re
from collections import Counter, deque
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, islice, pairwise, repeat
from typing import NamedTuple, Self

import numpy as np
import pandas as pd
from scipy import sparse

from vacua.preprocessing.cell_parsing import INVALID, CellValue, parse_number
from vacua.preprocessing.columns import ColumnValues, factorize_values
from vacua.solvers.iteration import iterate_conjugate_gradients

_MIN_TEXTS = 20
_MAX_TERMS = 30_000
_MAX_SINGULAR_AXES = 8
_TEXTS_PER_AXIS = 20
_MAX_SAMPLED_TEXTS = 2000
_MIN_SHARED_WORDS = 1.2  # in the average text, the words that some other texts also have
_MIN_AMOUNT_FRACTION = 0.7
_MIN_UNIT_FRACTION = 0.1
_MAX_UNITS = 3
_BARE_NUMBER = re.compile(r"-?[\d.,]+")
_RIDGE = 0.5
_RIDGE_ITERATIONS = 20
# Thai, Lao, Tibetan, Burmese and Khmer have no spaces, so each run of three letters is a word.
UNSPACED_LETTERS = r"\u0e01-\u0e4e\u0e81-\u0ece\u0f40-\u0fbc\u1000-\u103f\u1780-\u17d3"
_UNSPACED_RUN = re.compile(f"[{UNSPACED_LETTERS}]+")
# In Chinese and Japanese, each character is a word. The vowel signs of Indic scripts are not in \w.
_WORD_PATTERNS = {
    1: re.compile(r"[\u3040-\u9fff]|[^\W\u3040-\u9fff]+(?:\.[0-9]+)?"),
    2: re.compile(
        r"[\u3040-\u9fff]|"
        rf"(?:[^\W\u3040-\u9fff]+|[\u0900-\u0963\u0981-\u0df3{UNSPACED_LETTERS}]+)++(?:\.[0-9]+)?"
    ),
}
TOKENIZER_VERSION = 2
_FORMAT2_AMOUNT = re.compile(r"[^\w-]{0,3}(-?[0-9]{1,15}(?:,[0-9]{3}\b){0,4}(?:\.[0-9]+)?)")


class _TermCounts(NamedTuple):
    """The nonzero entries of a matrix (texts, terms) of counts."""

    text_indices: np.ndarray
    term_indices: np.ndarray
    counts: np.ndarray


def _split_words(text: str, tokenizer_version: int = TOKENIZER_VERSION) -> list[str]:
    if tokenizer_version > 1 and not text.isascii():
        text = _UNSPACED_RUN.sub(_join_trigrams, text)
    return _WORD_PATTERNS[tokenizer_version].findall(text.lower())


def _join_trigrams(match: re.Match[str]) -> str:
    return "".join(f" {match[0][i : i + 3]} " for i in range(max(len(match[0]) - 2, 1)))


def extract_terms(text: str, tokenizer_version: int = TOKENIZER_VERSION) -> list[str]:
    """Return the lowercase words of `text`, and then each pair of adjacent words."""
    words = _split_words(text, tokenizer_version)
    return words + [f"{first} {second}" for first, second in pairwise(words)]


def is_free_text(texts: Sequence[str]) -> bool:
    """Return whether the distinct `texts` are made of words that recur in some of them."""
    if len(texts) < _MIN_TEXTS:
        return False
    sample = _sample_texts(texts)
    words_by_text = (set(_split_words(text)) for text in sample)
    document_frequencies = Counter(chain.from_iterable(words_by_text))
    shared_word_count = sum(
        frequency
        for word, frequency in document_frequencies.items()
        if 1 < frequency < len(sample) and not word.isdigit()
    )
    return shared_word_count >= _MIN_SHARED_WORDS * len(sample)


@dataclass(frozen=True)
class Vocabulary:
    """The map from one column of free text to a few coordinates.

    Attributes:
        column: The index of the input column.
        terms: The words and the pairs of words, sorted.
        idf_weights: The inverse document frequency (terms,) of each term.
        axes: The directions (terms, axes) that TF-IDF vectors are projected on. The first ones
            predict the targets, and the others are singular vectors.
        training_coordinates: For each code of the column, the coordinates on those first axes,
            from fits without that text. A training text gets these, since the axes have seen it.
        tokenizer_version: 1 in model files of format 2, which take text without spaces as one word.
    """

    column: int
    terms: list[str]
    idf_weights: np.ndarray
    axes: np.ndarray
    training_coordinates: np.ndarray
    tokenizer_version: int = 1

    @classmethod
    def from_texts(cls, column: int, texts: Sequence[str]) -> tuple[Self, sparse.csr_array]:
        """Fit a vocabulary to the distinct `texts` of the input `column`.

        Returns:
            The vocabulary, with singular axes only, and the TF-IDF matrix (texts, terms).
        """
        from sklearn.utils.extmath import randomized_svd

        terms_by_text = [extract_terms(text) for text in texts]
        frequencies = Counter(chain.from_iterable(terms_by_text))
        terms_by_frequency = sorted(sorted(frequencies), key=frequencies.__getitem__, reverse=True)
        terms = sorted(terms_by_frequency[:_MAX_TERMS])
        entries = _count_terms(terms_by_text, _index_terms(terms))
        idf_weights = 1 + np.log(len(texts) / np.bincount(entries.term_indices))
        tfidf = sparse.csr_array(
            (_compute_tfidf(entries, idf_weights), (entries.text_indices, entries.term_indices)),
            (len(texts), len(terms)),
        )
        axis_count = min(_MAX_SINGULAR_AXES, len(texts) // _TEXTS_PER_AXIS, len(terms))
        _, _, right_vectors = randomized_svd(tfidf, axis_count, random_state=0)
        vocabulary = cls(
            column=column,
            terms=terms,
            idf_weights=idf_weights,
            axes=right_vectors.T,
            training_coordinates=np.zeros((0, 0)),
            tokenizer_version=TOKENIZER_VERSION,
        )
        return vocabulary, tfidf

    @cached_property
    def _term_indices(self) -> dict[str, int]:
        return _index_terms(self.terms)

    def __call__(self, values: ColumnValues, codes: np.ndarray) -> np.ndarray:
        """Return the coordinates (rows, axes) of the texts `values`, whose codes are `codes`.

        A missing text has the coordinates 0.
        """
        indices, texts = _factorize_texts(values)
        coordinates = self._project_texts(texts)[indices]
        is_training_text = codes >= 0
        supervised_axis_count = self.training_coordinates.shape[1]
        training_codes = codes[is_training_text].astype(int)
        coordinates[is_training_text, :supervised_axis_count] = self.training_coordinates[
            training_codes
        ]
        return coordinates

    def _project_texts(self, texts: list[str]) -> np.ndarray:
        """Return the TF-IDF vectors times the axes, and a last row of zeros for a missing text."""
        terms_by_text = [extract_terms(text, self.tokenizer_version) for text in texts]
        entries = _count_terms(terms_by_text, self._term_indices)
        products = self.axes[entries.term_indices].T * _compute_tfidf(entries, self.idf_weights)
        sums = [np.bincount(entries.text_indices, axis, len(texts) + 1) for axis in products]
        return np.array(sums, float).T


class Amount(NamedTuple):
    """The number that the cells of a text column start with, if they have one unit.

    Attributes:
        column: The index of the input column.
        unit: The unit in lowercase. None, in model files of format 2, stands for any.
        has_decimal_comma: Whether the numbers have a decimal comma.
    """

    column: int
    unit: str | None = None
    has_decimal_comma: bool = False

    @classmethod
    def from_texts(cls, column: int, unit: str, texts: Sequence[str]) -> Self:
        """Return the amount in `unit` with the decimal mark that parses more of the `texts`."""
        numbers = [_parse_leading_number(text)[:2] for text in _sample_texts(texts)]
        point_failures, comma_failures = np.isnan(numbers).sum(axis=0)
        return cls(column, unit, bool(comma_failures < point_failures))

    def parse_values(self, values: ColumnValues) -> np.ndarray:
        """Return the amount of each text in `values`, or NaN if it has none or another unit."""
        indices, texts = _factorize_texts(values)
        return np.array([*map(self._parse_text, texts), np.nan])[indices]

    def _parse_text(self, text: str) -> float:
        if self.unit is None:
            match = _FORMAT2_AMOUNT.match(text)
            return float(match[1].replace(",", "")) if match else np.nan
        number = _parse_leading_number(text)
        value = number.second if self.has_decimal_comma else number.first
        return value if number.unit.lower() == self.unit and abs(value) < 1e30 else np.nan


def _parse_leading_number(text: str) -> CellValue:
    return parse_number(text.lstrip("<>=≤≥~≈ "), allow_trailing_text=True)


def find_amount_units(texts: Sequence[str]) -> list[str]:
    """Return the frequent units of the distinct `texts`, if most are amounts such as "74 bhp".

    Bare numbers do not count, since they are taken as codes. The unit of "<5" or "18-25" is "".
    """
    if len(texts) <= 2:
        return []
    sample = _sample_texts(texts)
    numbers = [_parse_leading_number(text) for text in sample if not _BARE_NUMBER.fullmatch(text)]
    counts = Counter(number.unit.lower() for number in numbers if number is not INVALID)
    units = sorted(unit for unit in counts if counts[unit] >= _MIN_UNIT_FRACTION * len(sample))
    is_most = sum(counts[unit] for unit in units) > _MIN_AMOUNT_FRACTION * len(sample)
    return units if is_most and len(units) <= min(_MAX_UNITS, len(sample) / 2) else []


def fit_ridge_axes(tfidf: sparse.csr_array, y: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """Return the coefficients (terms, targets) of a ridge regression of y on `tfidf`.

    Args:
        tfidf: The TF-IDF matrix (texts, terms).
        y: The mean targets (texts, targets) of each text.
        counts: The number of rows with each text, with shape (texts, 1) or (texts, targets). A
            text's weight is 1 for one row, and tends to 2.
    """
    weights = counts / (1 + counts) * 2
    transposed = tfidf.T

    def apply_normal_matrix(axes: np.ndarray) -> np.ndarray:
        return transposed @ (weights * (tfidf @ axes)) + _RIDGE * axes

    right_side = transposed @ (weights * y)
    iterations = iterate_conjugate_gradients(
        apply_normal_matrix, lambda residual: residual, right_side
    )
    (last_iteration,) = deque(islice(iterations, _RIDGE_ITERATIONS), maxlen=1)
    return last_iteration[0]


def _sample_texts(texts: Sequence[str]) -> Sequence[str]:
    return texts[:: len(texts) // _MAX_SAMPLED_TEXTS + 1]


def _index_terms(terms: list[str]) -> dict[str, int]:
    return {term: index for index, term in enumerate(terms)}


def _count_terms(terms_by_text: list[list[str]], indices_by_term: dict[str, int]) -> _TermCounts:
    """Count the terms of each text that `indices_by_term` holds."""
    all_terms = chain.from_iterable(terms_by_text)
    term_indices = np.fromiter(map(indices_by_term.get, all_terms, repeat(-1)), int)
    text_indices = np.arange(len(terms_by_text)).repeat([len(terms) for terms in terms_by_text])
    flat_indices = text_indices * len(indices_by_term) + term_indices
    flat_indices, counts = np.unique(flat_indices[term_indices >= 0], return_counts=True)
    text_indices, term_indices = np.divmod(flat_indices, len(indices_by_term))
    return _TermCounts(text_indices, term_indices, counts)


def _compute_tfidf(entries: _TermCounts, idf_weights: np.ndarray) -> np.ndarray:
    """Return the value of each entry in TF-IDF vectors of unit length."""
    values = (1 + np.log(entries.counts)) * idf_weights[entries.term_indices]
    norms = np.sqrt(np.bincount(entries.text_indices, values**2))
    return values / norms[entries.text_indices]


def _factorize_texts(values: ColumnValues) -> tuple[np.ndarray, list[str]]:
    """Return each value's index among the distinct texts (−1 if missing), and those texts."""
    if len(values) == 1:  # pandas.factorize would take ten times as long
        indices = np.where(pd.isna(np.asarray(values)), -1, 0)
        return indices, [str(value) for value in values]
    indices, unique_values = factorize_values("", values)
    return indices, [str(value) for value in unique_values]
