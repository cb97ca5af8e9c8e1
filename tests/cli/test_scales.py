"""End-to-end tests of `vacua scales`."""

import numpy as np
import pandas as pd
import pytest
from commands import run_cli, run_cli_json


def write_columns(columns, directory):
    path = directory / "t.csv"
    pd.DataFrame(columns).to_csv(path, index=False)
    return path


def test_every_scale_is_listed_with_gain_and_lambda(tmp_path):
    rng = np.random.default_rng(0)
    hour = rng.uniform(0, 3000, 2500).round(2)
    y = np.sin(hour / 400) + 0.6 * np.sin(hour / 4) + rng.normal(0, 0.2, 2500)
    path = write_columns({"hour": hour, "y": y}, tmp_path)
    result = run_cli_json("scales", path, "--target", "y")
    coarse, fine = result["scales"]
    assert (result["rows"], result["lam"]) == (2500, coarse["lam"])
    assert set(fine) == {"gain", "lam", "explained", "kind", "J", "columns", "directions"}
    length_scales = [scale["columns"][0]["length"] for scale in (coarse, fine)]
    assert length_scales == pytest.approx([400 * np.sqrt(2), 4 * np.sqrt(2)], rel=0.25)

    stdout = run_cli("scales", path, "--target", "y").stdout
    assert "Found 2 scales" in stdout
    assert f"Scale 2 explains {fine['gain']:.0%} of the held-out variance" in stdout


def test_single_direction_is_printed_as_formula(tmp_path):
    a, b = np.random.default_rng(0).normal(size=(2, 300))
    path = write_columns({"a": a, "b": 100 * b, "y": np.sin(2 * a - b)}, tmp_path)
    assert "It has one direction: a - 0.005" in run_cli("scales", path, "--target", "y").stdout


@pytest.mark.parametrize("duplicate_count", [1, 3])
def test_target_encoding_does_not_leak_a_scale(tmp_path, duplicate_count):
    rng = np.random.default_rng(0)
    shop_indices = rng.integers(40, size=300)
    x, noise = rng.normal(size=(2, 300)).round(3)

    def find_scales(y):
        columns = {"shop": [f"shop {k}" for k in shop_indices], "x": x, "y": y}
        repeated = {name: np.repeat(values, duplicate_count) for name, values in columns.items()}
        return run_cli_json("scales", write_columns(repeated, tmp_path), "--target", "y")["scales"]

    assert find_scales(noise) == []
    best_scale = find_scales(rng.normal(size=40)[shop_indices] + 0.2 * noise)[0]
    assert best_scale["columns"][0]["name"].startswith("shop")


def test_groups_ranges_and_plot(tmp_path):
    rng = np.random.default_rng(0)
    batch = np.arange(30).repeat(5)
    x = batch + rng.random(150)

    def find_scales(y):
        path = write_columns({"$x$": x, "batch": batch, "y": y}, tmp_path)
        options = "--target", "y", "--group", "batch", "--plot", tmp_path / "scales.svg"
        return run_cli_json("scales", path, *options)["scales"]

    assert find_scales(rng.normal(size=30)[batch]) == []
    (column,) = find_scales(np.sin(x / 3) + 0.2 * rng.normal(size=150))[0]["columns"]
    assert column["range"][0] < column["length"] < column["range"][1]
    assert f"length {column['length']:.2g} in $x$" in (tmp_path / "scales.svg").read_text()
