"""The image files of `--plot`."""

from collections.abc import Generator
from contextlib import contextmanager
from pathlib import Path

from matplotlib.figure import Figure

from vacua.io.atomic import replace_atomically


@contextmanager
def write_figure(path: Path) -> Generator[Figure]:
    """Yield an empty figure, and then write it to `path` atomically, in its suffix's format."""
    figure = Figure(dpi=144, layout="constrained")
    yield figure
    with replace_atomically(path) as temporary_path:
        figure.savefig(temporary_path, format=path.suffix[1:].lower())
