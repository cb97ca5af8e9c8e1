"""Converters for argparse's `type=`, which parse an option's text and check its range."""

import math
from argparse import ArgumentTypeError
from collections.abc import Callable
from pathlib import Path

_METRIC_NAMES = "auto", "scalar", "diagonal", "full"


def _make_parser[T](
    convert: Callable[[str], T], is_valid: Callable[[T], bool], requirement: str
) -> Callable[[str], T]:
    """Return a converter whose error message says that the value "must be" the `requirement`."""

    def parse_value(text: str) -> T:
        error = ArgumentTypeError(f"must be {requirement}, not {text!r}")
        try:
            value = convert(text)
        except ValueError:
            raise error from None
        if not is_valid(value):
            raise error
        return value

    return parse_value


parse_cost = _make_parser(float, lambda cost: 0 < cost < math.inf, "a positive number")
parse_count = _make_parser(int, lambda count: count >= 1, "an integer of at least 1")
parse_fold_count = _make_parser(int, lambda count: count >= 2, "an integer of at least 2")
parse_holdout = _make_parser(float, lambda fraction: 0 <= fraction <= 0.9, "from 0 to 0.9")
parse_image = _make_parser(
    Path, lambda path: path.suffix.lower() in (".png", ".svg", ".pdf"), "a .png, .svg or .pdf file"
)
parse_level = _make_parser(float, lambda level: 0 < level < 1, "between 0 and 1, such as 0.9")
parse_probability = _make_parser(float, lambda p: 0 <= p <= 1, "a probability from 0 to 1")
parse_seconds = _make_parser(
    float, lambda seconds: 0 < seconds < math.inf, "a positive number of seconds"
)
parse_seed = _make_parser(int, lambda seed: 0 <= seed < 2**32, "an integer from 0 to 2^32 - 1")
parse_year = _make_parser(int, lambda year: 1000 <= year < 9900, "a year such as 1930")
_parse_probabilities = _make_parser(
    lambda text: [float(item) for item in text.split(",")],
    lambda probabilities: all(0 < p < 1 for p in probabilities),
    "numbers between 0 and 1, such as 0.1,0.5,0.9",
)
_parse_rank = _make_parser(int, lambda rank: rank > 0, f"{', '.join(_METRIC_NAMES)} or a rank")


def parse_quantiles(text: str) -> list[float]:
    """Return the distinct probabilities in the `text` of `--quantiles`, in its order."""
    return list(dict.fromkeys(_parse_probabilities(text)))


def parse_metric(text: str) -> str | int:
    """Return the `text` of `--metric` as the name of a metric or as a positive rank."""
    return text if text in _METRIC_NAMES else _parse_rank(text)
