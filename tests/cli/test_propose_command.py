"""`vacua propose`, and the options for goals that it shares with `vacua suggest`."""

import numpy as np
import pandas as pd
import pytest
from commands import run_cli, run_cli_json

import vacua

SPACE = """
a = {min = 0, max = 1}
b = {min = 0, max = 1}
stages = {min = 1, max = 5, step = 2}
solvent = ["water", "ethanol"]

[[linear_constraints]]
coefficients = {a = 1, b = 1}
max = 0.8
"""


@pytest.fixture(autouse=True)
def short_search(monkeypatch):
    monkeypatch.setattr("vacua.bayesopt.suggestion._INITIAL_POINT_COUNT", 50)
    monkeypatch.setattr("vacua.bayesopt.suggestion._NEIGHBOR_COUNT", 30)
    monkeypatch.setattr("vacua.bayesopt.suggestion._STEP_SIZES", [0.3, 0.1])
    monkeypatch.setattr("vacua.bayesopt.hyperparameter_samples._METROPOLIS_STEPS_PER_STAGE", 1)


@pytest.fixture(scope="module")
def data_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("propose")
    rng = np.random.default_rng(0)
    X = pd.DataFrame(rng.random((12, 2)).round(2), columns=["a", "b"])
    X = X.assign(stages=rng.integers(1, 6, 12), solvent=["water", "ethanol"] * 6)
    y = pd.DataFrame({"yield": X.a + X.b, "cost": X.a * X.stages})
    vacua.save(vacua.KernelLearningRegressor(metric="scalar").fit(X, y), directory / "m")
    X.assign(a=X.a / 2).to_csv(directory / "rows.csv", index=False)
    (directory / "space.toml").write_text(SPACE)
    return directory


def test_proposals_match_the_library(data_directory, tmp_path):
    options = ["--goal", "yield=max", "--goal", "cost=min", "--at-most", "cost=2", "--count", 2]
    options += ["--pending", data_directory / "rows.csv"]
    options += ["--out", tmp_path / "next.csv", "--plot", tmp_path / "front.svg"]
    result = run_cli_json("propose", data_directory / "m", data_directory / "space.toml", *options)

    model = vacua.load(data_directory / "m")
    expected = model.propose(
        {"a": (0, 1), "b": (0, 1), "stages": range(1, 6, 2), "solvent": ["water", "ethanol"]},
        2,
        {"yield": "max", "cost": "min"},
        constraints={"cost": (None, 2)},
        pending=pd.read_csv(data_directory / "rows.csv"),
        linear_constraints=[({"a": 1, "b": 1}, None, 0.8)],
    )
    assert [row["cells"] for row in result["proposals"]] == expected.to_dict("records")
    output = pd.read_csv(tmp_path / "next.csv")
    pd.testing.assert_frame_equal(output[expected.columns], expected, check_dtype=False)
    costs = [row["outcomes"]["cost"]["prediction"] for row in result["proposals"]]
    np.testing.assert_allclose([costs, output.prediction_cost], [model.predict(expected)[:, 1]] * 2)
    assert "cost (minimize)" in (tmp_path / "front.svg").read_text()


def test_title_states_the_goal_and_the_bounds(data_directory):
    options = "--goal", 1.2, "--target", "yield", "--at-least", "cost=99"
    stdout = run_cli("suggest", data_directory / "m", data_directory / "rows.csv", *options).stdout
    assert "Run 4 of 12 candidates, to bring yield to 1.2, with cost ≥ 99" in stdout
    assert "No run has met" in stdout


@pytest.mark.parametrize(
    ("space", "options", "message"),
    [
        ("a = ", [], "not valid TOML"),
        ("a = {min = 0}", [], "The factor 'a' must be like"),
        ("a = {min = 0, max = 1, step = 0.5}", [], "with integers"),
        (SPACE.replace("max = 0.8", "upper = 0.8"), [], "min, max or both"),
        (SPACE, ["--at-most", "cost=low"], "COLUMN=NUMBER"),
        (SPACE, ["--at-most", "2"], "Name one of them"),
        (SPACE, ["--goal", "yield=min"], "twice"),
        (SPACE, ["--goal", "cost=least"], "not 'least'"),
        (SPACE, ["--plot", "front.png"], "two targets"),
    ],
)
def test_errors_name_their_cause(data_directory, tmp_path, monkeypatch, space, options, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "space.toml").write_text(space)
    completed = run_cli("propose", data_directory / "m", "space.toml", "--goal=yield=max", *options)
    assert completed.status == 1
    assert message in completed.stderr
