"""The section of a model file for an ensemble's extrapolator, and its checks."""

import math

from vacua.extrapolation.continuation import HORIZONS, PHASES, Boundary, Continuation
from vacua.extrapolation.extrapolator import Extrapolator
from vacua.storage.array_specs import Sizes, check_fields, declare_booleans, declare_floats
from vacua.storage.codecs import (
    ARRAY,
    FLOAT,
    INTEGER,
    make_optional_codec,
    make_record_codec,
    make_sequence_codec,
)

_BOUNDARY = make_record_codec(Boundary, column=INTEGER, edge=FLOAT, span=FLOAT, margin=FLOAT)
_CONTINUATION = make_record_codec(
    Continuation,
    is_multiplicative=ARRAY,
    trends=ARRAY,
    variances=ARRAY,
    periods=ARRAY,
    cycles=ARRAY,
)
EXTRAPOLATOR = make_record_codec(
    Extrapolator,
    low=ARRAY,
    high=ARRAY,
    boundaries=make_sequence_codec(_BOUNDARY),
    continuations=make_sequence_codec(make_optional_codec(_CONTINUATION)),
)


def check_extrapolator(extrapolator: Extrapolator, sizes: Sizes) -> None:
    """Check `extrapolator` against the numbers of "inputs" and "targets" in `sizes`."""
    per_input = declare_floats("inputs", allows_infinity=True)
    check_fields(extrapolator, sizes, low=per_input, high=per_input)
    for boundary, continuation in zip(
        extrapolator.boundaries, extrapolator.continuations, strict=True
    ):
        is_finite = all(map(math.isfinite, boundary))
        has_lengths = boundary.span != 0 and boundary.margin > 0
        if not (is_finite and has_lengths and 0 <= boundary.column < sizes["inputs"]):
            raise ValueError(f"{boundary} is not the end of a range")
        if continuation:
            check_fields(
                continuation,
                sizes,
                is_multiplicative=declare_booleans("targets"),
                trends=declare_floats(len(HORIZONS), "targets"),
                variances=declare_floats(len(HORIZONS), "targets"),
                periods=declare_floats("periods"),
                cycles=declare_floats("periods", len(PHASES), "targets"),
            )
