"""Captures small, repeated computations as CUDA graphs, and replays them.

A batch of 256 rows takes a hundred operations, each of which takes longer to launch than to run. A
graph is launched once, together with its copies to and from the device.
"""

import threading
from collections.abc import Callable, Hashable, Sequence
from contextlib import nullcontext

import numpy as np
import torch
from torch import Tensor

from vacua.backends.arrays import to_device

type TensorFunction = Callable[[list[Tensor]], Sequence[Tensor]]

_MAX_GRAPHS = 4  # each keeps its memory on the device
_capture_lock = threading.Lock()  # PyTorch captures one graph at a time


class _CapturedGraph:
    """`function` between fixed host buffers. Without CUDA, it is called again at each replay."""

    def __init__(
        self, device: torch.device, function: TensorFunction, arrays: Sequence[np.ndarray]
    ) -> None:
        def allocate_host_buffer(tensor: Tensor) -> Tensor:
            is_pinned = device.type == "cuda"
            return torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu", pin_memory=is_pinned)

        def compute_results() -> Sequence[Tensor]:
            return function([buffer.to(device, non_blocking=True) for buffer in input_buffers])

        def update_outputs() -> None:
            for buffer, result in zip(output_buffers, compute_results(), strict=True):
                buffer.copy_(result, non_blocking=True)

        host_tensors = [to_device(array, "cpu") for array in arrays]
        input_buffers = [allocate_host_buffer(tensor).copy_(tensor) for tensor in host_tensors]
        # This warm-up run also compiles kernels, and lets the libraries allocate their workspaces.
        output_buffers = [allocate_host_buffer(result) for result in compute_results()]
        self.inputs = [buffer.numpy() for buffer in input_buffers]
        self.outputs = [buffer.numpy() for buffer in output_buffers]
        self.replay: Callable[[], None] = update_outputs
        if device.type == "cuda":
            graph = torch.cuda.CUDAGraph()
            graph.capture_begin(capture_error_mode="thread_local")
            try:
                update_outputs()
            finally:
                graph.capture_end()
            self.replay = graph.replay


class GraphCache:
    """The most recently used graphs of one `device`, which run one at a time on one stream."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None
        self._graphs: dict[Hashable, _CapturedGraph] = {}  # the least recently used comes first

    def run_function(
        self, key: Hashable, function: TensorFunction, arrays: Sequence[np.ndarray]
    ) -> list[np.ndarray]:
        """Return `function` of `arrays` as tensors, from a graph that is captured on first use.

        `function` must not branch on the values of its tensors, nor copy any to the host. `key`
        must identify everything else that it depends on, apart from their shapes and dtypes.
        """
        full_key = key, *((array.shape, array.dtype) for array in arrays)
        with _capture_lock, torch.cuda.stream(self._stream) if self._stream else nullcontext():
            graph = self._graphs.pop(full_key, None)
            if graph is None:
                graph = _CapturedGraph(self._device, function, arrays)
            self._graphs[full_key] = graph
            if len(self._graphs) > _MAX_GRAPHS:
                del self._graphs[next(iter(self._graphs))]
            for buffer, array in zip(graph.inputs, arrays, strict=True):
                buffer[...] = array
            graph.replay()
            if self._stream:
                self._stream.synchronize()
            results = [buffer.copy() for buffer in graph.outputs]
        if not np.isfinite(results[0]).all():
            # A graph cannot raise. An eager run reports the cause, such as a failed factorization.
            function([to_device(array, self._device) for array in arrays])
        return results
