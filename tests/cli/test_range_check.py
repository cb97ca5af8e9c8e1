"""The note of `vacua predict` and `vacua evaluate` on a column that has left its training range."""

import numpy as np
import pytest
from commands import make_regression_table, run_cli_json


@pytest.mark.parametrize("command", ["predict", "evaluate"])
@pytest.mark.parametrize(("shifted_count", "has_note"), [(0, False), (4, False), (6, True)])
def test_column_is_named_if_most_values_are_out_of_range(
    model_path, tmp_path, command, shifted_count, has_note
):
    table = make_regression_table(30, 2).assign(dose=np.linspace(1000, 5000, 30))
    table.loc[: shifted_count - 1, "dose"] *= 1000
    table.loc[10:, "dose"] = np.nan
    table.to_csv(tmp_path / "t.csv", index=False)
    options = ["--out", tmp_path / "p.csv"] if command == "predict" else []
    notes = run_cli_json(command, model_path, tmp_path / "t.csv", *options)["notes"]
    actual = [note.split(", so")[0] for note in notes if "training range" in note]
    assert actual == ["Column 'dose' is outside its training range in 6 of 10 values"] * has_note
