"""The parsed training rows of a model file. Formats 1 and 2 hold only their encoded features."""

import numpy as np

from vacua.preprocessing.columns import MISSING_CODE, UNSEEN_CODE
from vacua.preprocessing.encoder import Encoder


def recover_raw_rows(encoder: Encoder, X: np.ndarray) -> np.ndarray:
    """Return the parsed rows whose features under `encoder` are the training rows `X`.

    The result is exact, unless a text column has no code and too many categories for indicators.
    Then its rare categories are estimated, and its free text has the cross-fitted coordinates.
    """
    rules = np.array(encoder.rules)
    raw = np.full((len(X), len(encoder.columns)), np.nan)
    coded_columns = encoder.source_columns[rules == "code"]
    for j in np.setdiff1d(np.flatnonzero(encoder.text_mask), coded_columns):
        raw[:, j] = _recover_codes(encoder, X, j)
    for values, j, rule in zip(X.T, encoder.source_columns, rules, strict=True):
        if rule in ("value", "code") and encoder.columns[j].kind != "empty":
            raw[:, j] = values
        elif rule == "missing":
            raw[values == 1, j] = np.nan
    raw = encoder.append_derived_columns(raw)
    estimated_columns = np.setdiff1d(encoder.source_columns[rules == "table"], coded_columns)
    is_estimated_text = (rules == "words") & np.isin(encoder.source_columns, estimated_columns)
    raw[:, encoder.rule_arguments[is_estimated_text].astype(int)] = X[:, is_estimated_text]
    for k in np.flatnonzero(np.isin(rules, ["amount", "words"])):  # of a compressed model's texts
        is_unseen = raw[:, encoder.source_columns[k]] == UNSEEN_CODE
        raw[is_unseen, int(encoder.rule_arguments[k])] = X[is_unseen, k]
    return raw


def _recover_codes(encoder: Encoder, X: np.ndarray, j: int) -> np.ndarray:
    """Return the codes of text column `j` from its indicators, or from its ranks if it is ordered.

    Rows with no indicator are divided evenly among the other categories, by their target means.
    """
    rules = np.array(encoder.rules)
    is_from_column = encoder.source_columns == j
    indicators = np.flatnonzero(is_from_column & (rules == "category"))
    target_means = np.flatnonzero(is_from_column & (rules == "table"))
    indicated_codes = encoder.rule_arguments[indicators]
    codes = np.full(len(X), float(MISSING_CODE))
    for feature, code in zip(indicators, indicated_codes, strict=True):
        codes[X[:, feature] == 1] = code
    rare_rows = np.flatnonzero(~(X[:, indicators] == 1).any(axis=1))
    if encoder.columns[j].is_ordered:
        ranks = X[rare_rows, target_means[0]]  # an unseen level has the median rank
        codes[rare_rows] = np.where(ranks % 1 == 0, ranks, UNSEEN_CODE)
        return codes
    all_codes = np.arange(len(encoder.columns[j].categories))
    rare_codes = np.setdiff1d(all_codes, indicated_codes).astype(int)
    if len(target_means):
        table = encoder.lookup_tables[int(encoder.rule_arguments[target_means[0]])]
        rare_rows = rare_rows[np.argsort(X[rare_rows, target_means[0]], kind="stable")]
        rare_codes = rare_codes[np.argsort(table[rare_codes], kind="stable")]
    if len(rare_codes) and len(rare_rows):
        positions = np.arange(len(rare_rows)) * len(rare_codes) // len(rare_rows)
        codes[rare_rows] = rare_codes[positions]
    return codes
