"""The encoder's section of the model file, and its migration from format 2."""

from functools import partial

from vacua.preprocessing.cell_formats import DEFAULT_FORMAT, CellFormat
from vacua.preprocessing.columns import Column
from vacua.preprocessing.encoder import Encoder
from vacua.preprocessing.imputation import Imputer
from vacua.preprocessing.text import Amount, Vocabulary
from vacua.storage.codecs import (
    ARRAY,
    BOOLEAN,
    INTEGER,
    STRING,
    Codec,
    Renamed,
    make_optional_codec,
    make_record_codec,
    make_sequence_codec,
)

_STRINGS = make_sequence_codec(STRING)
_STRING_TUPLE = make_sequence_codec(STRING, tuple)

_CELL_FORMAT = make_record_codec(
    CellFormat,
    unit=STRING,
    convention=STRING,
    time_zone=STRING,
    first_year=INTEGER,
    last_year=INTEGER,
    missing=_STRING_TUPLE,
    is_lenient=BOOLEAN,
)
# Most columns have the default format, which is written as null.
_OPTIONAL_CELL_FORMAT = Codec(
    write=lambda value, arrays: (
        None if value == DEFAULT_FORMAT else _CELL_FORMAT.write(value, arrays)
    ),
    read=lambda record, arrays: _CELL_FORMAT.read(record, arrays) if record else DEFAULT_FORMAT,
)
COLUMN = make_record_codec(
    Column,
    name=STRING,
    kind=STRING,
    categories=_STRING_TUPLE,
    cell_format=_OPTIONAL_CELL_FORMAT,
    normalization=STRING,
    is_ordered=BOOLEAN,
)
_AMOUNT = make_record_codec(
    Amount, column=INTEGER, unit=make_optional_codec(STRING), has_decimal_comma=BOOLEAN
)
_VOCABULARY = make_record_codec(
    Vocabulary,
    column=INTEGER,
    terms=_STRINGS,
    idf_weights=ARRAY,
    axes=ARRAY,
    training_coordinates=ARRAY,
    tokenizer_version=INTEGER,
)
_IMPUTER = make_record_codec(
    Imputer, columns=ARRAY, knots=ARRAY, scores=ARRAY, loadings=ARRAY, noise_variances=ARRAY
)
ENCODER = make_record_codec(
    Encoder,
    columns=make_sequence_codec(COLUMN),
    has_column_names=BOOLEAN,
    has_integer_labels=BOOLEAN,
    names=_STRINGS,
    source_columns=ARRAY,
    rules=_STRINGS,
    rule_arguments=ARRAY,
    fill_values=ARRAY,
    lookup_tables=make_sequence_codec(ARRAY),
    amounts=make_sequence_codec(_AMOUNT),
    vocabularies=make_sequence_codec(_VOCABULARY),
    imputer=make_optional_codec(_IMPUTER),
)

# Format 2 has other keys. The defaults of the fields that it lacks give the outputs that it gave.
_renamed_array = partial(Renamed, codec=ARRAY)
FORMAT2_COLUMN = make_record_codec(Column, name=STRING, kind=STRING, categories=_STRING_TUPLE)
_FORMAT2_AMOUNT = Codec(
    write=lambda amount, _: amount.column, read=lambda column, _: Amount(int(column))
)
_FORMAT2_VOCABULARY = make_record_codec(
    Vocabulary,
    column=INTEGER,
    terms=_STRINGS,
    weights=_renamed_array("idf_weights"),
    axes=ARRAY,
    known=_renamed_array("training_coordinates"),
)
_FORMAT2_IMPUTER = make_record_codec(
    Imputer,
    columns=ARRAY,
    knots=ARRAY,
    scores=ARRAY,
    loadings=ARRAY,
    noise=_renamed_array("noise_variances"),
)
FORMAT2_ENCODER = make_record_codec(
    Encoder,
    columns=make_sequence_codec(FORMAT2_COLUMN),
    named=Renamed("has_column_names", BOOLEAN),
    names=_STRINGS,
    rules=_STRINGS,
    tables=Renamed("lookup_tables", make_sequence_codec(ARRAY)),
    amounts=make_sequence_codec(_FORMAT2_AMOUNT),
    vocabularies=make_sequence_codec(_FORMAT2_VOCABULARY),
    imputer=make_optional_codec(_FORMAT2_IMPUTER),
    owners=_renamed_array("source_columns"),
    arguments=_renamed_array("rule_arguments"),
    fills=_renamed_array("fill_values"),
)
