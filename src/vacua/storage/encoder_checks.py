"""The consistency of a loaded encoder. Each function raises ValueError for a violation."""

from typing import get_args

import pandas as pd

from vacua.preprocessing.categories import Normalization
from vacua.preprocessing.columns import UNSEEN_CODE, Column, ColumnKind
from vacua.preprocessing.encoder import Encoder
from vacua.preprocessing.text import TOKENIZER_VERSION, Vocabulary
from vacua.storage.array_specs import (
    Sizes,
    check_array,
    check_fields,
    declare_floats,
    declare_indices,
)


def count_codes(column: Column) -> int:
    """Return the number of categories, plus the codes of an unseen and of a missing one."""
    return len(column.categories) - UNSEEN_CODE


def check_encoder(encoder: Encoder) -> Sizes:
    """Check `encoder`, and return the sizes "columns", "raw columns" and "features"."""
    for column in encoder.columns:
        _check_column(column)
    if len(encoder.names) != len(encoder.rules):
        raise ValueError("Encoder.names and Encoder.rules differ in length")
    sizes = {"columns": len(encoder.columns), "features": len(encoder.rules)}
    raw_sources = declare_indices("raw columns", stop="columns")
    sizes = check_fields(encoder, sizes, raw_source_columns=raw_sources)
    check_fields(
        encoder,
        sizes,
        source_columns=declare_indices("features", stop="columns"),
        rule_arguments=declare_floats("features"),
        fill_values=declare_floats("features"),
    )
    _check_rule_arguments(encoder, sizes)
    for vocabulary in encoder.vocabularies:
        _check_vocabulary(vocabulary, encoder.columns[vocabulary.column])
    if encoder.imputer:
        # Subnormal values give a model of NaN, in whose place the encoder uses `fill_values`.
        check_fields(
            encoder.imputer,
            sizes,
            columns=declare_indices("imputed columns", stop="raw columns"),
            knots=declare_floats("imputed columns", "knots"),
            scores=declare_floats("imputed columns", "knots", allows_nan=True),
            loadings=declare_floats("imputed columns", "factors", allows_nan=True),
            noise_variances=declare_floats("imputed columns", allows_nan=True),
        )
    return sizes


def _check_column(column: Column) -> None:
    is_known_kind = column.kind in get_args(ColumnKind.__value__)
    if not is_known_kind or column.normalization not in get_args(Normalization.__value__):
        raise ValueError(f"column {column.name!r} has an unknown kind or normalization")
    if column.kind == "date" and column.cell_format.time_zone:
        pd.Timestamp(0, tz=column.cell_format.time_zone)  # raises for an unknown zone


def _check_rule_arguments(encoder: Encoder, sizes: Sizes) -> None:
    """Check the arguments that are indices, and the lookup tables that they select."""
    features = zip(encoder.rules, encoder.source_columns, encoder.rule_arguments, strict=True)
    for rule, j, argument in features:
        column = encoder.columns[j]
        match rule:
            case "category":
                start, stop = UNSEEN_CODE, len(column.categories)
            case "table" | "vector":
                start, stop = 0, len(encoder.lookup_tables)
            case "amount" | "words":
                start, stop = sizes["columns"], sizes["raw columns"]
            case _:
                continue
        if not start <= argument < stop:
            raise ValueError(f"Encoder.rule_arguments has an index outside range({start}, {stop})")
        if rule in ("table", "vector"):
            table = encoder.lookup_tables[int(argument)]
            check_array("Encoder.lookup_tables", table, declare_floats(count_codes(column)), sizes)


def _check_vocabulary(vocabulary: Vocabulary, column: Column) -> None:
    sizes = check_fields(
        vocabulary,
        {"terms": len(vocabulary.terms), "codes": count_codes(column)},
        idf_weights=declare_floats("terms"),
        axes=declare_floats("terms", "axes"),
        training_coordinates=declare_floats("codes", "supervised axes"),
    )
    if sizes["supervised axes"] > sizes["axes"]:
        raise ValueError("Vocabulary.training_coordinates has more columns than Vocabulary.axes")
    if not 1 <= vocabulary.tokenizer_version <= TOKENIZER_VERSION:
        raise ValueError(f"Vocabulary.tokenizer_version {vocabulary.tokenizer_version} is unknown")
