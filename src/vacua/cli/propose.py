"""`vacua propose`: choose the next experiments in a search space by Bayesian optimization."""

import tomllib
from argparse import Namespace
from pathlib import Path
from typing import Any

import pyarrow as pa

from vacua.cli import terminal
from vacua.cli.experiments import BatchRequest, print_batch
from vacua.io.strings import format_count, quote_text
from vacua.io.writing import write_table


def run_command(options: Namespace) -> dict[str, Any]:
    """Propose rows in the space that `options` names, and return the JSON result."""
    with terminal.show_progress("Reading") as report_progress:
        request = BatchRequest.from_options(options, options.space)
        space, linear_constraints = _read_space(options.space)
        report_progress("Choosing", 0.2)
        X = request.model.propose(
            space,
            options.count,
            **request.arguments,
            pending=request.pending,
            linear_constraints=linear_constraints,
        )
        columns, records = request.predict_batch(X)
        # A list of levels may mix types, or have dates.
        cells = X.astype(dict.fromkeys(X.select_dtypes(exclude=["number", "bool"]), str))
        if options.out:
            arrays = [*(pa.array(cells[name]) for name in cells), *columns.values()]
            write_table(options.out, [pa.table(arrays, [*cells, *columns])])
        if options.plot:
            request.write_plot(options.plot, X)
    proposals = [
        {"cells": row, **record}
        for row, record in zip(cells.to_dict("records"), records, strict=True)
    ]
    return {"proposals": proposals, **request.build_result(options)}


def _read_space(path: Path) -> tuple[dict[str, Any], list[tuple[Any, Any, Any]]]:
    """Return the `space` and the `linear_constraints` of `propose`, from a TOML file."""
    try:
        entries = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except ValueError as error:
        raise ValueError(f"{path} is not valid TOML: {error}") from None
    tables = entries.pop("linear_constraints", [])
    if not isinstance(tables, list) or not all(map(_is_linear_constraint, tables)):
        raise ValueError(
            f"In {path}, each [[linear_constraints]] must have coefficients, and min, max or both."
        )
    space = {name: _convert_factor(name, entry) for name, entry in entries.items()}
    return space, [(table["coefficients"], table.get("min"), table.get("max")) for table in tables]


def _is_linear_constraint(table: Any) -> bool:
    keys = set(table) if isinstance(table, dict) else set()
    return {"coefficients"} < keys <= {"coefficients", "min", "max"}


def _convert_factor(name: str, entry: Any) -> Any:
    """Return a TOML table as a tuple or a range, and any other `entry` unchanged."""
    match entry:
        case {"min": lower, "max": upper, **rest} if not rest:
            return lower, upper
        case {"min": int(lower), "max": int(upper), "step": int(step), **rest} if (
            step > 0 and not rest
        ):
            return range(lower, upper + 1, step)
        case dict():
            raise ValueError(
                f"The factor {quote_text(name)} must be like {{min = 0.5, max = 2}}, or like "
                f"{{min = 1, max = 5, step = 1}} with integers, and is {entry}."
            )
    return entry


def print_result(result: dict[str, Any]) -> None:
    """Print the `result` of `run_command`."""
    proposals = result["proposals"]
    subject = f"Run {format_count(len(proposals), 'experiment')}"
    print_batch(result, subject, proposals, range(1, len(proposals) + 1))
