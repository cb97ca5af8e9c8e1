"""What the report and the files of `vacua fit` disclose of the training rows."""

import base64
import os
import re
import stat

import numpy as np
import pandas as pd
import pytest
from commands import run_cli_json

import vacua
from vacua.report.page import write_report


def read_page_and_plot_text(path):
    page = path.read_text(encoding="utf-8")
    images = re.findall(r'base64,([^"]+)"', page)
    svgs = [base64.b64decode(image).decode() for image in images]
    return " ".join(re.findall(r">([^<]+)<", "".join([page, *svgs])))


def test_report_shows_cells_only_of_test_rows_and_files_are_private(tmp_path, short_training):
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"income": rng.choice(np.arange(10_001, 99_999, 10), 150, replace=False)})
    table["job"] = ["rare job"] * 4 + rng.choice(["clerk", "nurse"], 146).tolist()
    table["debt"] = rng.choice(np.arange(10_003, 99_999, 10), 150, replace=False)
    job_effects = table.job.map({"rare job": 9, "clerk": 0, "nurse": 3})
    table["y"] = table.income * table.debt / 1e9 + job_effects + rng.normal(0, 0.1, 150)
    table.to_csv(tmp_path / "t.csv", index=False)
    options = ["--target", "y", "--metric", "diagonal", "--holdout", 0.2]
    options += ["--out", tmp_path / "m", "--out-of-fold", tmp_path / "o.csv"]
    result = run_cli_json("fit", tmp_path / "t.csv", *options, "--report", tmp_path / "r.html")

    def find_cells(text):
        return set(re.findall(r"\d+", text)) & set(map(str, [*table.income, *table.debt]))

    text = read_page_and_plot_text(tmp_path / "r.html")
    assert all(part in text for part in ("typical profiles", "nurse", "Interaction strength"))
    assert (find_cells(text), "rare job" in text) == (set(), False)
    assert "rare job" in result["effects"]["job"]

    with pytest.warns(UserWarning, match="were in the training table"):
        write_report(vacua.load(tmp_path / "m"), tmp_path / "r.html", table[:9], table.y[:9])
    shown_cells = find_cells(read_page_and_plot_text(tmp_path / "r.html"))
    assert set() < shown_cells <= find_cells(table[:9].to_csv())

    if os.name == "posix":
        modes = {path.name: stat.S_IMODE(path.stat().st_mode) for path in tmp_path.iterdir()}
        assert modes == {"m": 0o600, "o.csv": 0o600} | dict.fromkeys(
            ["t.csv", "r.html"], modes["t.csv"]
        )


@pytest.mark.skipif(os.name != "posix", reason="File modes are POSIX's")
def test_saved_model_is_private_unless_it_replaces_a_shared_file(tmp_path, short_training):
    model = vacua.KernelLearningRegressor(metric="scalar").fit([[0], [1], [2]], [0, 1, 2])
    vacua.save(model, tmp_path / "m")
    assert stat.S_IMODE((tmp_path / "m").stat().st_mode) == 0o600
    (tmp_path / "m").chmod(0o640)
    vacua.save(model, tmp_path / "m")
    assert stat.S_IMODE((tmp_path / "m").stat().st_mode) == 0o640
