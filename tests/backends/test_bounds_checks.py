"""The compiler's bounds-checked mode.

Arrays are views into the middle of larger buffers, so a missed check cannot corrupt the process.
"""

import os
import subprocess
import sys
from functools import partial

import numpy as np
import pytest

from vacua.backends.cpu.jit import CHECK_BOUNDS, JitFunction
from vacua.backends.cpu.tracing import (
    Array,
    Lanes,
    for_lanes,
    for_range,
    for_rows,
    while_loop,
)

checked = partial(JitFunction, check_bounds=True)
raises_out_of_bounds = partial(pytest.raises, IndexError, match="out of bounds")


def make_padded_matrix():
    """Return a buffer of ones, and a (3, 10) view of it with a margin on every side."""
    buffer = np.ones((7, 100))
    return buffer, buffer[2:5, 40:50]


def read_scalar(matrix, i, j, out):
    out[0] = matrix[i, j]


@checked
def read_vector(matrix, i, j, out):
    out[0] = matrix[i, Lanes(j, 4)].sum()


@checked
def read_masked_vector(matrix, i, j, out):
    out[0] = matrix[i, Lanes(j, 8).mask_from(j + 4)].sum()


@checked
def read_through_row_view(matrix, i, j, out):
    out[0] = matrix[i][j]


@checked
def read_through_slice(matrix, i, j, out):
    out[0] = matrix.slice_from(i, j)[0, 0]


@checked
def write_scalar(matrix, i, j, out):
    matrix[i, j] = 0


@checked
def write_vector(matrix, i, j, out):
    matrix[i, Lanes(j, 4)] = 0


@checked
def write_masked_vector(matrix, i, j, out):
    matrix[i, Lanes(j, 8).mask_from(j + 4)] = 0


@pytest.mark.parametrize(
    ("access_matrix", "width"),
    [
        (checked(read_scalar), 1),
        (read_vector, 4),
        (read_masked_vector, 4),
        (read_through_row_view, 1),
        (read_through_slice, 1),
        (write_scalar, 1),
        (write_vector, 4),
        (write_masked_vector, 4),
    ],
    ids=lambda value: value.function.__name__ if isinstance(value, JitFunction) else None,
)
def test_access_one_step_outside_any_axis_raises_and_writes_nothing(access_matrix, width):
    buffer, matrix = make_padded_matrix()
    last_start = 10 - width
    for i, j in [(-1, 0), (3, 0), (0, -1), (0, last_start + 1), (2**40, 0), (0, -(2**40))]:
        with raises_out_of_bounds():
            access_matrix(matrix, i, j, np.zeros(1))
    assert buffer.all()
    for i, j in [(0, 0), (2, last_start)]:
        out = np.zeros(1)
        access_matrix(matrix, i, j, out)
        is_write = access_matrix.function.__name__.startswith("write")
        assert out[0] == (0 if is_write else width)
        assert matrix[i, j : j + width].sum() == (0 if is_write else width)


def test_fully_masked_access_may_be_anywhere():
    @checked
    def clear_no_lanes(matrix, i, j):
        matrix[i, Lanes(j, 8).mask_from(j)] = 0

    buffer, matrix = make_padded_matrix()
    clear_no_lanes(matrix, 4, 20)
    assert buffer.all()


def test_loop_over_rows_checks_its_range_before_it_starts():
    @checked
    def scale_column(matrix, factors, start, stop, j):
        for row, factor in for_rows([matrix, factors], start, stop):
            row[j] *= factor

    buffer, matrix = make_padded_matrix()
    factors = np.full(9, 2.0)[3:6]
    for arguments in [(-1, 2, 0), (0, 4, 0), (0, 2**40, 0), (0, 3, 10)]:
        with raises_out_of_bounds():
            scale_column(matrix, factors, *arguments)
    with raises_out_of_bounds():
        scale_column(matrix, factors[:2], 0, 3, 0)
    scale_column(matrix, factors, 7, 7, 0)
    assert (buffer == 1).all()
    scale_column(matrix, factors, 1, 3, 9)
    assert matrix[:, 9].tolist() == [1, 2, 2]


def test_scratch_arrays_are_checked():
    @checked
    def write_scratch(index):
        Array.allocate_scratch(float, 8)[index] = 0

    write_scratch(7)
    with raises_out_of_bounds():
        write_scratch(8)


def test_selected_array_is_checked_against_the_selected_shape():
    @checked
    def clear_entry(first, second, uses_second, index):
        first.replace_if(uses_second != 0, second)[index] = 0

    buffer = np.ones(9)
    clear_entry(buffer[:2], buffer, True, 5)
    with raises_out_of_bounds():
        clear_entry(buffer[:2], buffer, False, 6)
    assert np.flatnonzero(buffer == 0).tolist() == [5]


def test_violation_ends_a_loop_that_would_not_terminate():
    @checked
    def wait_for_nonzero(flags):
        for _ in while_loop(lambda: flags[1] == 0):
            pass

    with raises_out_of_bounds():
        wait_for_nonzero(np.ones(2)[:1])


def test_violation_propagates_through_a_graph():
    @checked
    def clear_rows(matrix, row_count):
        for i in for_range(row_count):
            for j in for_lanes(matrix.shape[1]):
                matrix[i, j] = 0

    _, matrix = make_padded_matrix()
    valid_graph = clear_rows.bind_call(matrix, 3)
    invalid_graph = valid_graph + clear_rows.bind_call(matrix, 4)
    with raises_out_of_bounds():
        invalid_graph()


def test_both_modes_are_cached_separately(tmp_path, monkeypatch):
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(tmp_path))
    _, matrix = make_padded_matrix()
    for _ in range(2):  # the second round loads from the cache
        JitFunction(read_scalar, check_bounds=False)(matrix, 3, 0, np.zeros(1))
        with raises_out_of_bounds():
            JitFunction(read_scalar, check_bounds=True)(matrix, 3, 0, np.zeros(1))
    assert len(list(tmp_path.iterdir())) == 2


FIT_SCRIPT = """
import hashlib
import numpy as np
from vacua import KernelLearningRegressor
from vacua.backends.cpu import pair_loops
from vacua.learning.config import TrainingConfig

rng = np.random.default_rng(0)
X = rng.normal(size=(330, 4))
y = np.abs(X[:, 0]) * X[:, 1] + rng.normal(size=330) / 5
model = KernelLearningRegressor()
model.training_config = TrainingConfig(max_members=1)
model.fit(X, y)
iterative_model = KernelLearningRegressor(metric=np.eye(4), solver="cg").fit(X, y)
outputs = [
    model.predict(X[:1]),
    model.predict_interval(X + 0.1),
    model.predict_gradient(X),
    model.explain(X[:2], tolerance=0.2).values,
    iterative_model.predict_interval(X + 0.1),
]
digests = [hashlib.sha256(np.asarray(output).tobytes()).hexdigest() for output in outputs]
print(pair_loops.fill_gram.check_bounds, *digests)
"""


def test_environment_variable_selects_the_mode_and_results_are_bit_identical(capsys):
    exec(FIT_SCRIPT, {})  # in this process's mode, whose loops are already loaded
    current_mode, *current_digests = capsys.readouterr().out.split()
    environment = os.environ | {"VACUA_BOUNDS_CHECK": "0" if CHECK_BOUNDS else "1"}
    output = subprocess.check_output([sys.executable, "-c", FIT_SCRIPT], env=environment, text=True)
    other_mode, *other_digests = output.split()
    assert (current_mode, other_mode) == (str(CHECK_BOUNDS), str(not CHECK_BOUNDS))
    assert current_digests == other_digests
