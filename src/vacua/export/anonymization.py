"""An encoder, warps and value grids that hold nothing of fewer than `MIN_ROW_COUNT` rows."""

from collections import Counter
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Self

import numpy as np
from scipy import sparse
from sklearn.feature_extraction.text import TfidfVectorizer

from vacua.ensemble.dataset import Dataset
from vacua.ensemble.ensemble import Ensemble
from vacua.kernels import Warp
from vacua.preprocessing.columns import MISSING_CODE, UNSEEN_CODE
from vacua.preprocessing.encoder import CODE_RULES, Encoder
from vacua.preprocessing.imputation import Imputer
from vacua.preprocessing.text import Vocabulary, extract_terms, fit_ridge_axes

MIN_ROW_COUNT = 5
_MAX_BIN_COUNT = 1000  # into which the rare values of a column are merged


def compute_grid(values: np.ndarray, counts: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Return ascending values that represent a column, by microaggregation.

    A value of at least `MIN_ROW_COUNT` rows is kept. The others are binned in order, and each bin
    of at least that many rows becomes their mean under random weights. Equal weights could
    reproduce one of several evenly spaced values.

    Args:
        values: The column, of shape (rows,). NaN is ignored.
        counts: The number of input rows that each value stands for.
        rng: The source of the weights.
    """
    is_observed = ~np.isnan(values)
    distinct_values, indices = np.unique(values[is_observed], return_inverse=True)
    distinct_counts = np.bincount(indices, counts[is_observed]).astype(int)
    is_frequent = distinct_counts >= MIN_ROW_COUNT
    rare_values = distinct_values[~is_frequent].repeat(distinct_counts[~is_frequent])
    grid = distinct_values[is_frequent]
    if bin_count := min(len(rare_values) // MIN_ROW_COUNT, _MAX_BIN_COUNT):
        bins = np.arange(len(rare_values)) * bin_count // len(rare_values)
        weights = rng.uniform(1, 2, len(rare_values))
        means = np.bincount(bins, weights * rare_values) / np.bincount(bins, weights)
        grid = np.union1d(grid, means)
    return grid if len(grid) else np.zeros(1)


def round_to_grid(values: np.ndarray, grid: np.ndarray) -> np.ndarray:
    """Return the nearest entry of `grid` to each of the `values`. NaN stays NaN."""
    midpoints = grid[:-1] + np.diff(grid) / 2
    return np.where(np.isnan(values), np.nan, grid[midpoints.searchsorted(values)])


@dataclass(frozen=True)
class AnonymizedRows:
    """The training rows under an encoder that has no rare category, term or value.

    The encoder has the features of the original one, so the same kernels can read them. Only the
    encoder and the grids may become part of a model.

    Attributes:
        dataset: The original training rows.
        encoder: The new encoder, for which a rare category is an unseen one.
        counts: The number of input rows that each row of `dataset` stands for.
        raw: The rows as `encoder` parses them.
        rounded_raw: The same, with each number rounded to its column's grid.
        features: The features of `raw`.
        feature_grids: The grid of each feature.
    """

    dataset: Dataset
    encoder: Encoder
    counts: np.ndarray
    raw: np.ndarray
    rounded_raw: np.ndarray
    features: np.ndarray
    feature_grids: list[np.ndarray]

    @classmethod
    def from_ensemble(cls, ensemble: Ensemble, rng: np.random.Generator) -> Self:
        """Return the anonymized training rows of `ensemble`."""
        dataset = ensemble.dataset
        counts = _count_input_rows(dataset)
        encoder, raw = _drop_rare_texts(ensemble.encoder, dataset.raw_rows, counts)

        rounded_raw = raw.copy()
        for j in np.setdiff1d(np.arange(raw.shape[1]), np.flatnonzero(encoder.text_mask)):
            rounded_raw[:, j] = round_to_grid(raw[:, j], compute_grid(raw[:, j], counts, rng))
        if encoder.imputer:
            imputer = Imputer.from_rows(rng.permutation(rounded_raw), encoder.imputer.columns)
            encoder = replace(encoder, imputer=imputer)

        grids = [compute_grid(values, counts, rng) for values in encoder.compute_features(raw).T]
        fill_values = encoder.fill_values.copy()
        for j in np.flatnonzero(~np.isin(encoder.rules, ["category", *CODE_RULES])):
            fill_values[j] = round_to_grid(fill_values[j], grids[j])
        encoder = replace(encoder, fill_values=fill_values)
        return cls(dataset, encoder, counts, raw, rounded_raw, encoder.compute_features(raw), grids)

    @classmethod
    def keep_rows(cls, ensemble: Ensemble) -> Self:
        """Return the training rows of `ensemble` as they are, for a model that holds them."""
        dataset, encoder, raw = ensemble.dataset, ensemble.encoder, ensemble.dataset.raw_rows
        features = encoder.compute_features(raw)
        grids = [np.unique(values) for values in features.T]
        return cls(dataset, encoder, _count_input_rows(dataset), raw, raw, features, grids)

    @cached_property
    def input_grids(self) -> list[np.ndarray]:
        """The standardized grid of each kernel input."""
        scaler = self.dataset.feature_scaler
        by_input = zip(scaler.active_columns, scaler.center, scaler.scale, strict=True)
        return [
            np.unique((self.feature_grids[j] - center) / scale) for j, center, scale in by_input
        ]

    def compute_inputs(self, fold: int | None) -> np.ndarray:
        """Return the kernel inputs, whose target encodings have not seen `fold` if it is given."""
        scaler = self.dataset.feature_scaler
        inputs = scaler.transform(self.features)
        if fold is None:
            return inputs
        is_lookup = np.isin(self.encoder.rules, ["table", "vector"])[scaler.active_columns]
        is_supervised = np.isin(scaler.active_columns, self.dataset.supervised_features)
        is_known = self.raw[:, self.dataset.sample.source_columns] != UNSEEN_CODE
        cross_fitted = self.dataset.get_fold_sample(fold).X
        return np.where(is_lookup & is_supervised & is_known, cross_fitted, inputs)

    def round_warp(self, warp: Warp) -> Warp:
        """Return about the same function as `warp`, with its knots on the inputs' grids."""
        knots = np.full(warp.knots.shape, np.inf)
        values = np.zeros(warp.values.shape)
        for k, column in enumerate(warp.columns):
            old_knots = warp.knots[k, : warp.piece_counts[k] + 1]
            new_knots = np.unique(round_to_grid(old_knots, self.input_grids[column]))
            new_values = np.interp(new_knots, old_knots, warp.values[k, : len(old_knots)])
            if len(new_knots) == 1:
                new_knots = new_knots + np.arange(2)
                new_values = new_values + np.arange(2)
            knots[k, : len(new_knots)] = new_knots
            values[k, : len(new_knots)] = new_values
        return Warp(warp.columns, knots, values)


def _count_input_rows(dataset: Dataset) -> np.ndarray:
    return np.bincount(dataset.row_indices[dataset.row_indices >= 0], minlength=len(dataset.X))


def _drop_rare_texts(
    encoder: Encoder, raw: np.ndarray, counts: np.ndarray
) -> tuple[Encoder, np.ndarray]:
    """Return `encoder` without rare categories and terms, and the rows `raw` as it parses them."""
    columns = list(encoder.columns)
    names = list(encoder.names)
    arguments = encoder.rule_arguments.copy()
    tables = list(encoder.lookup_tables)
    vocabularies = list(encoder.vocabularies)
    new_raw = raw.copy()
    for j in np.flatnonzero(encoder.text_mask):
        categories = columns[j].categories
        codes = raw[:, j].astype(int)
        code_count = len(categories) - UNSEEN_CODE
        category_counts = np.bincount(codes % code_count, counts, code_count)[:UNSEEN_CODE]
        # The levels of an ordered categorical come from its dtype, and their ranks must stay.
        frequent_codes = np.flatnonzero((category_counts >= MIN_ROW_COUNT) | columns[j].is_ordered)
        old_codes = np.append(frequent_codes, [UNSEEN_CODE, MISSING_CODE])  # by new code
        new_codes = np.full(code_count, UNSEEN_CODE)  # by old code
        new_codes[frequent_codes] = np.arange(len(frequent_codes))
        new_codes[MISSING_CODE] = MISSING_CODE
        new_raw[:, j] = new_codes[codes]
        columns[j] = replace(columns[j], categories=tuple(categories[c] for c in frequent_codes))

        for k in np.flatnonzero(encoder.source_columns == j):
            if encoder.rules[k] in ("table", "vector"):
                tables[int(arguments[k])] = tables[int(arguments[k])][old_codes]
            elif encoder.rules[k] == "category":
                arguments[k] = new_codes[int(arguments[k])]
                if arguments[k] == UNSEEN_CODE:  # the indicator is then 0 for every known category
                    names[k] = f"{columns[j].name} (rare category {k})"
        for k, vocabulary in enumerate(vocabularies):
            if vocabulary.column == j:
                texts = np.array(categories, object)
                vocabulary = _drop_rare_terms(vocabulary, texts, category_counts)
                coordinates = vocabulary.training_coordinates[old_codes]
                vocabularies[k] = replace(vocabulary, training_coordinates=coordinates)

    new_encoder = replace(
        encoder,
        columns=columns,
        names=names,
        rule_arguments=arguments,
        lookup_tables=tables,
        vocabularies=vocabularies,
    )
    start = len(columns) + len(encoder.amounts)
    for vocabulary in vocabularies:
        j = vocabulary.column
        texts = np.array([*encoder.columns[j].categories, None, None], object)
        stop = start + vocabulary.axes.shape[1]
        new_raw[:, start:stop] = vocabulary(texts[raw[:, j].astype(int)], new_raw[:, j])
        start = stop
    return new_encoder, new_raw


def _drop_rare_terms(vocabulary: Vocabulary, texts: np.ndarray, counts: np.ndarray) -> Vocabulary:
    """Return a vocabulary of frequent terms, whose axes reproduce the coordinates of the `texts`.

    `texts` has the text of each code, and `counts` its number of rows.
    """
    analyzer = partial(extract_terms, tokenizer_version=vocabulary.tokenizer_version)
    term_counts = Counter[str]()
    for text, count in zip(texts, counts, strict=True):
        term_counts.update(dict.fromkeys(analyzer(text), count))
    terms = [term for term in vocabulary.terms if term_counts[term] >= MIN_ROW_COUNT]
    if not terms:
        return replace(vocabulary, terms=[], idf_weights=np.zeros(0), axes=vocabulary.axes[:0])
    vectorizer = TfidfVectorizer(
        analyzer=analyzer, vocabulary=terms, smooth_idf=False, sublinear_tf=True
    )
    tfidf = sparse.csr_array(vectorizer.fit_transform(texts))
    axes = fit_ridge_axes(tfidf, vocabulary(texts, np.arange(len(texts))), counts[:, None])
    return replace(vocabulary, terms=terms, idf_weights=vectorizer.idf_, axes=axes)
