"""The `vacua` command line.

Each command is the module of its name. Its `run_command` takes the parsed options and returns a
result of JSON values, and its `print_result` writes that result as text. A command's module is
imported only when it runs, so that `--help` does not wait for NumPy.
"""

import gc
import io
import json
import os
import signal
import sys
import threading
import warnings
from argparse import Namespace
from collections.abc import Callable, Generator, Sequence
from contextlib import contextmanager, redirect_stdout
from importlib import import_module
from types import FrameType, ModuleType

from vacua.cli.arguments import build_parser
from vacua.io.atomic import find_descriptor
from vacua.io.strings import make_printable

_TERMINATION_SIGNALS = "SIGTERM", "SIGHUP", "SIGBREAK"  # Windows has SIGBREAK instead of SIGHUP
# A shell reports 128 plus the number of the signal.
_INTERRUPTED_STATUS = 130
_BROKEN_PIPE_STATUS = 141


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command in `argv`, which defaults to the arguments of the process.

    Returns:
        The exit status: 0 for success, 1 for invalid input, 130 if interrupted, and 141 if standard
        output was closed.

    Raises:
        SystemExit: With status 2 for invalid usage, or 0 after `--help`.
    """
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")
    parser = build_parser()
    options = parser.parse_args(argv)
    if options.command is None:
        parser.print_help()
        return 0
    try:
        _dispatch_command(options)
    except BrokenPipeError:  # as in `vacua fit ... | head`
        # Redirect the output, or the interpreter's final flush would fail again.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return _BROKEN_PIPE_STATUS
    except KeyboardInterrupt:
        _print_error("interrupted. No file was left partially written.")
        return _INTERRUPTED_STATUS
    except OSError as error:
        path = error.filename
        _print_error(f"{path}: {error.strerror}." if path and error.strerror else str(error))
        return 1
    except (ValueError, MemoryError) as error:
        _print_error(str(error) or "out of memory.")
        return 1
    return 0


def _dispatch_command(options: Namespace) -> None:
    """Run the command and print its result, with each distinct `UserWarning` added to its notes."""
    with _interrupt_on_termination(), warnings.catch_warnings(record=True) as caught_warnings:
        command = _import_command(options.command)
        result = command.run_command(options)
    messages = [
        str(warning.message)
        for warning in caught_warnings
        if issubclass(warning.category, UserWarning)
    ]
    result["notes"] = [*result.get("notes", ()), *dict.fromkeys(messages)]
    with redirect_stdout(sys.stderr if _writes_file_to_stdout(options) else sys.stdout):
        if options.json:
            sys.stdout.write(json.dumps(result, indent=2, allow_nan=False) + "\n")
        else:
            command.print_result(result)
        sys.stdout.flush()


def _writes_file_to_stdout(options: Namespace) -> bool:
    """Return whether an output option names standard output, which a summary would corrupt."""
    paths = [getattr(options, name, None) for name in ("out", "report", "out_of_fold")]
    return any(find_descriptor(path) == 1 for path in paths if path)


def _import_command(name: str) -> ModuleType:
    """Import a command's module, and exempt the imported objects from garbage collection.

    They live until the process exits, and scanning them would take a fifth of a run.
    """
    gc.disable()
    try:
        return import_module(f"vacua.cli.{name}")
    finally:
        gc.freeze()
        gc.enable()


def _print_error(message: str) -> None:
    single_line = " ".join(message.splitlines())
    sys.stderr.write(f"vacua: error: {make_printable(single_line)}\n")


@contextmanager
def _interrupt_on_termination() -> Generator[None]:
    """Raise `KeyboardInterrupt` on a termination signal, so that temporary files are removed.

    A signal that is ignored, as under `nohup`, stays ignored.
    """
    handled_signals = []
    if threading.current_thread() is threading.main_thread():
        handled_signals = [
            number
            for number in signal.Signals
            if number.name in _TERMINATION_SIGNALS and signal.getsignal(number) == signal.SIG_DFL
        ]

    def set_handler(handler: Callable[[int, FrameType | None], None] | signal.Handlers) -> None:
        for number in handled_signals:
            signal.signal(number, handler)

    def raise_interrupt(number: int, frame: FrameType | None) -> None:
        # These signals often come in pairs, and the second must not abort the cleanup.
        set_handler(lambda number, frame: None)
        raise KeyboardInterrupt

    set_handler(raise_interrupt)
    try:
        yield
    finally:
        set_handler(signal.SIG_DFL)
