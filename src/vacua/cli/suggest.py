"""`vacua suggest`: choose the next experiments from candidates by Bayesian optimization."""

from argparse import Namespace
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from vacua.cli import inputs, outputs, terminal
from vacua.cli.experiments import BatchRequest, print_batch
from vacua.io.sources import CellBatch
from vacua.io.strings import format_count
from vacua.io.writing import write_table
from vacua.preprocessing.cells import cast_to_text, is_nested_or_binary


def run_command(options: Namespace) -> dict[str, Any]:
    """Choose rows from the candidates that `options` names, and return the JSON result."""
    with terminal.show_progress("Reading") as report_progress:
        request = BatchRequest.from_options(options, options.candidates)
        reader = inputs.create_input_reader(request.model, options)
        source, parsed_batches = reader.stream_batches(options.candidates)
        batches, frames, _ = zip(*parsed_batches, strict=True)

        report_progress("Choosing", 0.5)
        X = pd.concat(frames, ignore_index=True)
        indices = request.model.suggest(
            X, options.count, **request.arguments, pending=request.pending
        )
        selected_batch = _take_rows(batches, indices)
        columns, records = request.predict_batch(X.iloc[indices])
        if options.out:
            columns = {"row": selected_batch.row_numbers, **columns}
            write_table(options.out, [outputs.append_columns(source, selected_batch, columns)])
        if options.plot:
            request.write_plot(options.plot, X.iloc[indices])

    cells = dict(zip(source.labels, map(_format_cells, selected_batch.columns), strict=True))
    suggestions = [
        {
            "position": int(index),
            "row": int(selected_batch.row_numbers[i]),
            "cells": {name: texts[i] for name, texts in cells.items()},
            **records[i],
        }
        for i, index in enumerate(indices)
    ]
    result = request.build_result(options, source.warnings)
    return {"candidates": len(X), "suggestions": suggestions, **result}


def _take_rows(batches: Sequence[CellBatch], indices: np.ndarray) -> CellBatch:
    """Return the rows at these indices into the concatenation of the batches."""
    chunks_by_column = zip(*(batch.columns for batch in batches), strict=True)
    columns = [
        pa.chunked_array(chunks).take(indices).combine_chunks() for chunks in chunks_by_column
    ]
    row_numbers = np.concatenate([batch.row_numbers for batch in batches])
    return CellBatch(columns, row_numbers[indices])


def _format_cells(column: pa.Array) -> list[str]:
    if not is_nested_or_binary(column.type):
        column = cast_to_text(column)
    return ["" if cell is None else str(cell) for cell in column.to_pylist()]


def print_result(result: dict[str, Any]) -> None:
    """Print the `result` of `run_command`."""
    suggestions = result["suggestions"]
    subject = f"Run {len(suggestions)} of {format_count(result['candidates'], 'candidate')}"
    print_batch(result, subject, suggestions, [suggestion["row"] for suggestion in suggestions])
