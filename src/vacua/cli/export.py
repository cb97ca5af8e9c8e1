"""`vacua export`: write a compressed model that holds no training row, as a model file or ONNX."""

from argparse import Namespace
from typing import Any

from vacua.cli import inputs, terminal
from vacua.estimators import load, save
from vacua.estimators.onnx_files import export_onnx, require_onnx
from vacua.io.strings import format_count


def run_command(options: Namespace) -> dict[str, Any]:
    """Export the model that `options` names, and return the JSON result."""
    inputs.require_safe_outputs([options.out], [options.model])
    is_onnx = options.out.suffix.lower() == ".onnx"
    if is_onnx:
        try:
            require_onnx()
        except ModuleNotFoundError as error:
            raise ValueError(str(error)) from None
    with terminal.show_progress("Compressing"):
        model = load(options.model)
        if options.centers or not model.ensemble_.is_compressed:
            model = model.compress(options.centers)
        if is_onnx:
            export_onnx(model, options.out, options.level)
        else:
            save(model, options.out)
    return {
        "model": str(options.out),
        "centers": max(len(member.expansion.alpha) for member in model.ensemble_.members),
        "compression_loss": model.compression_loss_,
    }


def print_result(result: dict[str, Any]) -> None:
    """Print the `result` of `run_command`."""
    terminal.print_line(
        f"Wrote {result['model']}, with {format_count(result['centers'], 'center')} and no "
        f"training row. Its held-out error is {result['compression_loss']:.3f} times the full "
        "model's."
    )
    terminal.print_notes(result["notes"])
