"""The draws that replace missing values and unseen categories."""

import numpy as np
import pandas as pd

from vacua.preprocessing.columns import UNSEEN_CODE
from vacua.preprocessing.encoder_fitting import fit_encoder
from vacua.preprocessing.missing_values import MissingValueMarginalizer
from vacua.preprocessing.schema import Schema


def test_duplicate_draws_are_evaluated_once():
    draws = np.column_stack([np.arange(16) % 2, np.arange(16) % 3 / 2])
    marginalizer = MissingValueMarginalizer(
        is_categorical=np.array([True, False]),
        draws=draws,
        novelty=np.ones((2, 2)),
        is_marginalized=np.ones((2, 2), bool),
        source_columns=np.arange(2),
    )
    raw = np.array([[UNSEEN_CODE, 7], [1, 7], [1, np.nan], [UNSEEN_CODE, np.nan]])
    batch_sizes = []

    def predict_linear(completed_rows):
        batch_sizes.append(len(completed_rows))
        return completed_rows @ [[10], [1]]

    cell_mask = marginalizer.find_marginalized_cells(raw)
    ((rows, outputs),) = marginalizer.evaluate_draws(raw, cell_mask, None, predict_linear)
    expected = [10 * draws[:, 0] + 7, 10 + draws[:, 1], draws @ [10, 1]]
    np.testing.assert_array_equal(outputs[:, :, 0].T, expected)
    assert rows.tolist() == [0, 2, 3]
    assert batch_sizes == [2 + 3 + 6]


def test_unseen_text_keeps_its_amount_when_every_training_text_recurs():
    frame = pd.DataFrame({"age": ["18-25", "26-40", "41-65"] * 4, "city": [*"abcd"] * 3})
    schema = Schema.from_table(frame)
    y, weights = np.zeros((12, 1)), np.ones(12)
    encoded = fit_encoder(
        schema, schema.parse_table(frame), y, weights, np.arange(12), 1, ("amounts",)
    )
    marginalizer = MissingValueMarginalizer.fit(encoded.encoder, encoded.raw, y, weights, 1.0)
    raw = encoded.encoder.parse_table(pd.DataFrame({"age": ["66-80"], "city": ["e"]}))
    assert raw.tolist() == [[UNSEEN_CODE, UNSEEN_CODE, 66]]
    assert marginalizer.find_marginalized_cells(raw).tolist() == [[False, True]]
