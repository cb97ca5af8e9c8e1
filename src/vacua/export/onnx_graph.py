"""A builder of ONNX graphs, whose tensors have NumPy's operators. All floats are float64."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from onnx import ModelProto, NodeProto, TensorProto, ValueInfoProto, helper, numpy_helper

ML_DOMAIN = "ai.onnx.ml"
_OPSETS = {"": 18, ML_DOMAIN: 2}
_IR_VERSION = 8  # the least for those, so that older runtimes load the file
_NAME_PREFIX = "vacua/"

type _Rows = Sequence[np.ndarray] | np.ndarray


class Graph:
    """Collects the inputs, constants, nodes and outputs of one model."""

    def __init__(self) -> None:
        self._inputs: list[ValueInfoProto] = []
        self._outputs: list[ValueInfoProto] = []
        self._nodes: list[NodeProto] = []
        self._constants: dict[tuple[str, tuple[int, ...], bytes], TensorProto] = {}

    def add_input(self, name: str, is_text: bool = False) -> Tensor:
        """Return a new input of shape (rows,)."""
        element_type = TensorProto.STRING if is_text else TensorProto.DOUBLE
        self._inputs.append(self._describe_value(name, element_type, []))
        return Tensor(self, name)

    def add_output(self, name: str, tensor: Tensor, row_shape: Sequence[int]) -> None:
        """Make `tensor`, of shape (rows, *`row_shape`), an output."""
        self._outputs.append(self._describe_value(name, TensorProto.DOUBLE, row_shape))
        self._nodes.append(helper.make_node("Identity", [tensor.name], [name]))

    def add_constant(self, value: Any) -> Tensor:
        """Return a tensor of `value`, an array or a number. Equal ones are stored once."""
        array = np.asarray(value)
        key = array.dtype.str, array.shape, array.tobytes()
        if key not in self._constants:
            name = f"{_NAME_PREFIX}constant{len(self._constants)}"
            self._constants[key] = numpy_helper.from_array(array, name)
        return Tensor(self, self._constants[key].name)

    def add_node(self, operator: str, *operands: Any, **attributes: Any) -> Tensor:
        """Return the result of `operator`. An operand that is no `Tensor` becomes a constant."""
        tensors = [x if isinstance(x, Tensor) else self.add_constant(x) for x in operands]
        name = f"{_NAME_PREFIX}{operator}{len(self._nodes)}"
        self._nodes.append(
            helper.make_node(operator, [tensor.name for tensor in tensors], [name], **attributes)
        )
        return Tensor(self, name)

    def build_model(self, metadata: dict[str, str]) -> ModelProto:
        """Return the model, with this `metadata`."""
        constants = list(self._constants.values())
        model = helper.make_model(
            helper.make_graph(self._nodes, "vacua", self._inputs, self._outputs, constants),
            opset_imports=[helper.make_opsetid(*opset) for opset in _OPSETS.items()],
            ir_version=_IR_VERSION,
            producer_name="vacua",
        )
        helper.set_model_props(model, metadata)
        return model

    def _describe_value(
        self, name: str, element_type: int, row_shape: Sequence[int]
    ) -> ValueInfoProto:
        if not name or name in [value.name for value in self._inputs]:
            raise ValueError(
                f"ONNX cannot have a column named {name!r}, since each input and output needs a "
                "name of its own. Rename it through feature_names_in_."
            )
        return helper.make_tensor_value_info(name, element_type, ["rows", *row_shape])


def _define_operator(operator: str, is_reflected: bool = False) -> Any:
    def apply_operator(tensor: Tensor, other: Any) -> Tensor:
        operands = (other, tensor) if is_reflected else (tensor, other)
        return tensor.graph.add_node(operator, *operands)

    return apply_operator


@dataclass(frozen=True, eq=False)
class Tensor:
    """A value in a `graph`. ONNX casts nothing, so an operand of a float tensor must be a float."""

    graph: Graph
    name: str

    __array_ufunc__ = None  # so that an array on the left defers to the reflected operator
    __add__ = __radd__ = _define_operator("Add")
    __mul__ = __rmul__ = _define_operator("Mul")
    __and__ = _define_operator("And")
    __or__ = _define_operator("Or")
    __sub__ = _define_operator("Sub")
    __rsub__ = _define_operator("Sub", is_reflected=True)
    __truediv__ = _define_operator("Div")
    __rtruediv__ = _define_operator("Div", is_reflected=True)
    __matmul__ = _define_operator("MatMul")
    __gt__ = _define_operator("Greater")
    __ge__ = _define_operator("GreaterOrEqual")
    __lt__ = _define_operator("Less")

    def __mod__(self, divisor: Any) -> Tensor:
        return self - self // divisor * divisor

    def __floordiv__(self, divisor: Any) -> Tensor:
        return (self / divisor).apply("Floor")

    def apply(self, operator: str, *operands: Any, **attributes: Any) -> Tensor:
        """Return the result of `operator` on this tensor and any further `operands`."""
        return self.graph.add_node(operator, self, *operands, **attributes)

    def take(self, indices: Any, axis: int = -1) -> Tensor:
        """Return the entries at `indices` along `axis`, as `np.take` does."""
        return self.apply("Gather", indices, axis=axis)

    def sum(self, axis: int = -1, keepdims: bool = True) -> Tensor:
        """Return the sum along `axis`."""
        return self.apply("ReduceSum", [axis], keepdims=int(keepdims))

    def clip(self, low: Any, high: Any) -> Tensor:
        """Return the entries limited to the range from `low` to `high`, which are broadcast."""
        return self.apply("Max", low).apply("Min", high)

    def to_float(self) -> Tensor:
        """Return the entries as float64."""
        return self.apply("Cast", to=TensorProto.DOUBLE)

    def to_index(self) -> Tensor:
        """Return the entries as int64."""
        return self.apply("Cast", to=TensorProto.INT64)


def where(condition: Tensor, if_true: Any, if_false: Any) -> Tensor:
    """Return the entries of `if_true` where `condition` holds, and of `if_false` elsewhere."""
    return condition.apply("Where", if_true, if_false)


def join_columns(blocks: Sequence[Tensor], column_indices: Sequence[Any] = ()) -> Tensor:
    """Return the `blocks` side by side, with their columns at `column_indices` if given."""
    joined = blocks[0].apply("Concat", *blocks[1:], axis=-1)
    return joined.take(np.argsort(np.concatenate(column_indices))) if column_indices else joined


def find_rows(mask: Tensor) -> Tensor:
    """Return the indices of the rows of `mask` (rows, columns) that have a true entry."""
    return (mask.to_float().sum(keepdims=False) > 0.0).apply("NonZero").take(0, axis=0)


def replace_rows(tensor: Tensor, rows: Tensor, values: Tensor) -> Tensor:
    """Return `tensor` with `values` at the indices `rows`."""
    return tensor.apply("ScatterND", rows.apply("Unsqueeze", [1]), values)


def interpolate(x: Tensor, knots: _Rows, values: _Rows, extrapolates: bool = False) -> Tensor:
    """Return a piecewise linear function of each column of `x`, by binary search.

    Args:
        x: Finite numbers of shape (..., columns).
        knots: The ascending knots of each column, or one array for all. Tied ones share a value.
        values: The function's values there.
        extrapolates: Whether the outer pieces continue. Otherwise the function is constant there.
    """
    step_count = int(np.ceil(np.log2(max(map(len, knots)))))
    knot_table = np.full((len(knots), 2**step_count), np.inf)
    value_table, slope_table = np.zeros((2, *knot_table.shape))
    for j, (column_knots, column_values) in enumerate(zip(knots, values, strict=True)):
        widths = np.diff(column_knots)
        slopes = np.diff(column_values) / np.where(widths > 0, widths, np.inf)
        count = len(column_knots)
        knot_table[j, :count] = column_knots
        value_table[j, :count] = column_values
        slope_table[j, :count] = np.append(slopes, slopes[-1] if extrapolates else 0)

    def look_up(table: np.ndarray, indices: Tensor) -> Tensor:
        return x.graph.add_constant(table.ravel()).take(indices)

    if not extrapolates:
        x = x.apply("Max", knot_table[:, 0])
    indices = x.graph.add_constant(np.arange(len(knots)) * 2**step_count)
    for power in reversed(range(step_count)):
        next_indices = indices + 2**power
        indices = where(x >= look_up(knot_table, next_indices), next_indices, indices)
    offsets = x - look_up(knot_table, indices)
    return look_up(value_table, indices) + look_up(slope_table, indices) * offsets
