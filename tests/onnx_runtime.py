"""Running an exported graph in ONNX Runtime."""

import onnxruntime
import pandas as pd


def run_onnx(path, X):
    """Return the outputs by name of the graph at `path`, for the frame `X`."""
    session = onnxruntime.InferenceSession(path)
    inputs = {}
    for name, values in X.items():
        if values.dtype.kind == "M":
            values = (values - pd.Timestamp(0)) / pd.Timedelta(days=1)
        is_number = values.dtype.kind in "if"
        inputs[name] = values.to_numpy(float) if is_number else values.to_numpy(object, na_value="")
    names = [output.name for output in session.get_outputs()]
    return dict(zip(names, session.run(None, inputs), strict=True))
