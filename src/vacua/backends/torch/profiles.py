"""Kernel values in plain PyTorch, for devices and shapes that the Triton kernels do not cover."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from vacua.backends.packing import (
    EXPONENTIAL_FORM,
    MAX_SQRT_DISTANCE,
    SQRT_FORM,
    PackedKernel,
)
from vacua.backends.profile_tables import BITS, MAX_DISTANCE, MIN_DISTANCE, OCTAVES, PIECES


class DeviceKernel(NamedTuple):
    """A packed kernel of `tensors`, with a copy of its layout that needs no synchronization."""

    tensors: PackedKernel
    host_layout: np.ndarray

    def select_term(self, term_index: int) -> DeviceKernel:
        """Return the kernel with only the term at `term_index`."""
        term = slice(term_index, term_index + 1)
        layout, coefficients, tables = self.tensors
        tensors = PackedKernel(layout[term], coefficients[term], tables)
        return DeviceKernel(tensors, self.host_layout[term])


def evaluate_kernel(a: Tensor, b: Tensor, kernel: DeviceKernel) -> Tensor:
    """Return k(a, b). The first axis of `a` and `b` holds features, and the others broadcast."""
    total = a.new_zeros(np.broadcast_shapes(a.shape[1:], b.shape[1:]))
    term_layouts = kernel.host_layout.tolist()
    for term_layout, coefficients in zip(term_layouts, kernel.tensors.coefficients, strict=True):
        start, stop, power, form, code_count = term_layout
        r = torch.zeros_like(total)
        for k in range(start - code_count, stop):
            if k < start:  # a gap, which counts where its code is unequal
                difference = a[k] * (a[k - code_count] != b[k - code_count])
            else:
                difference = a[k] - b[k]
            if power == 2:
                r.addcmul_(difference, difference)
            else:
                r.add_(difference.abs_())

        rate, pole, c0, c1, c2, c3 = coefficients
        if form == EXPONENTIAL_FORM:
            total += c0 * torch.exp(-rate * r)
        elif form == SQRT_FORM:
            s = r.sqrt().clamp(max=MAX_SQRT_DISTANCE)
            factor = c0 + s * (c1 + s * (c2 + s * c3)) + torch.where(s > 0, pole / s, 0)
            total += factor * torch.exp(-s)
        else:
            total += c0 * _evaluate_table(kernel.tensors.tables[form], r.double())
    return total


def _evaluate_table(table: Tensor, r: Tensor) -> Tensor:
    """Return the tabulated profile at each entry of the float64 tensor `r`."""
    mantissa, exponent = torch.frexp(r.clamp(max=MAX_DISTANCE))
    position_in_octave = (2 * mantissa - 1) * 2**BITS
    piece = (exponent.long() - 1 + OCTAVES) * 2**BITS + position_in_octave.long()
    piece = torch.where(r < MIN_DISTANCE, PIECES, piece)
    u = 2 * position_in_octave.frac() - 1
    total = torch.zeros_like(u)
    for coefficients in reversed(table.unbind(1)):
        total = total * u + coefficients[piece]
    return total
