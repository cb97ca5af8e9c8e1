"""The options --loss, --weight, --exposure and --quantiles."""

import numpy as np
import pandas as pd
import pytest
from commands import make_classification_table, run_cli, run_cli_json
from sklearn import metrics

import vacua
from vacua.cli.arguments import LOSS_NAMES, build_parser
from vacua.cli.inputs import read_training_table
from vacua.estimators.losses import LIKELIHOODS
from vacua.report.page import write_report

pytestmark = pytest.mark.usefixtures("short_training")

FACTOR_OPTIONS = "--exposure", "years", "--weight", "policies"


def make_policies(row_count, seed):
    rng = np.random.default_rng(seed)
    age = rng.uniform(18, 80, row_count).round(2)
    years = rng.uniform(0.2, 4, row_count).round(2)
    claims = rng.poisson(years * np.exp(2 - age / 25))
    policies = rng.integers(1, 4, row_count)
    return pd.DataFrame({"age": age, "years": years, "policies": policies, "claims": claims})


def write_csv(table, directory):
    table.to_csv(directory / "t.csv", index=False)
    return directory / "t.csv"


def assert_error(expected_text, *arguments):
    completed = run_cli(*arguments)
    assert completed.status == 1
    assert expected_text in completed.stderr


@pytest.fixture(scope="module")
def pricing_directory(tmp_path_factory):
    return tmp_path_factory.mktemp("pricing")


@pytest.fixture(scope="module")
def pricing_result(pricing_directory):
    return run_cli_json(
        *("fit", write_csv(make_policies(100, 0), pricing_directory), "--target", "claims"),
        *("--loss", "poisson", *FACTOR_OPTIONS, "--holdout", "0.4", "-o", pricing_directory / "m"),
        *("--out-of-fold", pricing_directory / "held_out.csv"),
    )


@pytest.fixture
def pricing_model_path(pricing_result, pricing_directory):
    return pricing_directory / "m"


def test_command_line_lists_every_loss():
    assert tuple(LIKELIHOODS) == LOSS_NAMES


def test_fit_measures_weighted_deviance_of_totals(pricing_result, pricing_directory):
    assert [column["name"] for column in pricing_result["columns"]] == ["age"]
    assert pricing_result["left_out"] == {"policies": "the weight", "years": "the exposure"}
    assert pricing_result["loss_weights"] == {"poisson": 1}
    rows = pd.read_csv(pricing_directory / "held_out.csv").dropna()
    expected = metrics.mean_poisson_deviance(
        rows.claims, rows.prediction, sample_weight=rows.policies
    )
    (target,) = pricing_result["test"]["targets"]
    deviances = {name: scores["deviance"] for name, scores in target["scores"].items()}
    assert (target["deviance_loss"], deviances["vacua"]) == ("poisson", pytest.approx(expected))
    # The true model is a GLM, whose deviance is near 1 only if it has the exposures.
    assert max(deviances["vacua"], deviances["GLM"]) < 1.6 < deviances["training mean"]
    assert target["coverage_90"] > 0.8


def test_predict_uses_exposure_in_every_column(pricing_model_path, tmp_path):
    table = make_policies(8, 1)
    table.loc[0, "years"] = 0
    path = write_csv(table.drop(columns="policies"), tmp_path)
    arguments = "--quantiles", "0.05,0.5", "--explain", "-o", tmp_path / "p.csv"
    assert run_cli_json("predict", pricing_model_path, path, *arguments)["notes"] == []
    actual = pd.read_csv(tmp_path / "p.csv")
    model = vacua.load(pricing_model_path)
    np.testing.assert_allclose(actual.prediction, model.predict(table) * table.years)
    quantiles = model.predict_quantiles(table, [0.05, 0.5], exposure=table.years)
    np.testing.assert_allclose(actual[["prediction_q0.05", "prediction_q0.5"]], quantiles)
    np.testing.assert_allclose(actual.prediction_lower, quantiles[:, 0])
    np.testing.assert_allclose(actual.average + actual.reason_1_effect, actual.prediction)


def test_evaluate_and_report_use_fitted_columns(pricing_model_path, tmp_path):
    table = make_policies(80, 1)
    path = write_csv(table, tmp_path)
    totals = vacua.load(pricing_model_path).predict(table, exposure=table.years)
    expected = metrics.mean_poisson_deviance(table.claims, totals, sample_weight=table.policies)
    scores = run_cli_json("evaluate", pricing_model_path, path)["test"]["targets"][0]["scores"]
    assert scores["vacua"]["deviance"] == pytest.approx(expected)
    assert scores["GLM"]["deviance"] < 1.5

    sentence = f"a mean Poisson deviance of {scores['vacua']['deviance']:.3f}"
    assert sentence in run_cli("evaluate", pricing_model_path, path).stdout
    run_cli_json("report", pricing_model_path, "--table", path, "-o", tmp_path / "r.html")
    page = (tmp_path / "r.html").read_text(encoding="utf-8")
    for text in (sentence, "Trained on 100 rows", "with weights", "for an exposure of 1"):
        assert text in page


def test_absent_columns_give_a_note_or_an_error(pricing_model_path, tmp_path):
    table = make_policies(20, 1)
    path = write_csv(table.drop(columns="policies").rename(columns={"years": "term"}), tmp_path)
    predict_arguments = "predict", pricing_model_path, path, "-o", tmp_path / "p.csv"
    (note,) = run_cli_json(*predict_arguments)["notes"]
    assert "no column 'years' for the exposure, so the predictions are for an exposure of 1" in note
    rates = pd.read_csv(tmp_path / "p.csv").prediction
    run_cli_json(*predict_arguments, "--exposure", "TERM")
    np.testing.assert_allclose(pd.read_csv(tmp_path / "p.csv").prediction, rates * table.years)
    assert_error("no column 'span'", *predict_arguments, "--exposure", "span")

    assert_error("no column 'years' for the exposure", "evaluate", pricing_model_path, path)
    result = run_cli_json("evaluate", pricing_model_path, path, "--exposure", "term")
    assert "every row has weight 1" in result["notes"][0]
    assert not result["test"]["weighted"]


@pytest.mark.parametrize(
    ("column", "cell", "expected_text"),
    [
        ("years", -1, "The exposure 'years' is -1 in row 7."),
        ("years", None, "The exposure 'years' is missing in row 7."),
        ("years", 0, "The exposure 'years' is 0 in row 7, but the target 'claims' is not."),
        ("years", "long", "row 7"),
        ("policies", -2, "The weight 'policies' is -2 in row 7."),
        ("policies", None, "The weight 'policies' is missing in row 7."),
        ("claims", -3, "'claims' is -3 in row 7, but --loss poisson needs targets that are at"),
    ],
)
def test_errors_give_the_row_in_the_file(pricing_model_path, tmp_path, column, cell, expected_text):
    table = make_policies(30, 1).astype(object)
    table.loc[[1, 5], "claims"] = [None, 2]  # a skipped row must not shift the numbers
    table.loc[5, column] = cell
    path = write_csv(table, tmp_path)
    fit_options = "--target", "claims", "--loss", "poisson", *FACTOR_OPTIONS, "-o", tmp_path / "m"
    assert_error(expected_text, "fit", path, *fit_options, "--skip-missing-target")
    assert_error(expected_text, "evaluate", pricing_model_path, path, "--skip-missing-target")
    if column == "years" and cell != 0:
        assert_error(expected_text, "predict", pricing_model_path, path, "-o", tmp_path / "p.csv")


@pytest.mark.parametrize(
    ("options", "expected_text"),
    [
        ("--target claims --loss gamma", "needs targets that are positive"),
        ("--target label --loss poisson", "--loss poisson is for regression"),
        ("--target label --exposure years", "--exposure is for regression"),
        ("--target claims --task classification --loss tweedie", "is read as classes"),
        ("--target claims --weight label", "must hold numbers, but is 'a' in row 2."),
        ("--target claims --weight zero", "is 0 in every row"),
        ("--target claims --weight empty", "is missing in row 2."),
        ("--target claims --weight claims", "can have no other role"),
        ("--target claims --weight years --exposure years", "both the weight and the exposure"),
    ],
)
def test_fit_refuses_unsuitable_options(tmp_path, options, expected_text):
    table = make_policies(20, 0).assign(label=["a", "b"] * 10, zero=0, empty=None)
    path = write_csv(table, tmp_path)
    assert_error(expected_text, "fit", path, *options.split(), "-o", tmp_path / "m")


@pytest.mark.parametrize("text", ["0,0.5", "50", "0.1,,0.9", "nan"])
def test_quantiles_must_be_probabilities(text):
    completed = run_cli("predict", "m", "t.csv", "--quantiles", text)
    assert completed.status == 2
    assert "between 0 and 1" in completed.stderr


def test_rows_of_factor_zero_are_left_out_and_rare_counts_are_numbers(tmp_path):
    table = make_policies(20, 0).assign(claims=[0, 1] * 10)
    table.loc[[2, 4], "years"] = 0
    table.loc[3, ["policies", "years"]] = 0
    arguments = ["fit", str(write_csv(table, tmp_path)), "--target", "claims", *FACTOR_OPTIONS]
    actual = read_training_table(build_parser().parse_args(arguments))
    assert actual.task == "regression"
    np.testing.assert_array_equal(actual.factors.exposures, table.years.drop([2, 3, 4]))
    assert actual.warnings == [
        "The weight 'policies' is 0 in 1 row, first in row 5: left out.",
        "The exposure 'years' is 0 in 2 rows, first in row 4: left out.",
    ]


def test_weights_apply_to_classes(tmp_path):
    table = make_classification_table(60, 0)
    table["w"] = np.where(table.bought == "No", 1, 30)
    path = write_csv(table, tmp_path)
    model_path = tmp_path / "m"
    options = "--target", "bought", "--weight", "w", "--folds", "2", "-o", model_path
    (target,) = run_cli_json("fit", path, *options)["test"]["targets"]
    assert np.sum(target["confusion"]["counts"]) == table.w.sum()
    # Unweighted, these would be the other way around.
    assert target["commonest"]["class"] == "=Yes"
    assert target["scores"]["class frequencies"]["accuracy"] > 0.7
    assert (vacua.load(model_path).predict(table) == "=Yes").mean() > 0.4

    for option, value in [("--quantiles", "0.5"), ("--exposure", "w")]:
        arguments = "predict", model_path, path, option, value, "-o", tmp_path / "p.csv"
        assert_error(f"{option} is for regression", *arguments)


def test_named_loss_is_evaluated_on_internal_folds(tmp_path):
    table = make_policies(40, 0)
    table["claims"] = np.random.default_rng(0).poisson(np.exp(5 - table.age / 15))
    path = write_csv(table[["age", "claims"]], tmp_path)
    result = run_cli_json(
        "fit", path, "--target", "claims", "--loss", "tweedie", "-o", tmp_path / "m"
    )
    (target,) = result["test"]["targets"]
    assert result["test"]["own_folds"]
    assert target["deviance_loss"] == "tweedie"
    assert target["scores"]["GLM"]["deviance"] < target["scores"]["training mean"]["deviance"] / 3


def test_model_from_python_needs_its_exposure_named(tmp_path):
    table = make_policies(40, 0)
    model = vacua.KernelLearningRegressor(loss="squared_error")
    model.fit(table[["age", "years"]], table.claims, exposure=table.years)
    vacua.save(model, tmp_path / "m")
    path = write_csv(make_policies(40, 1), tmp_path)
    assert_error("Name its column with --exposure", "evaluate", tmp_path / "m", path)
    result = run_cli_json("evaluate", tmp_path / "m", path, "--exposure", "years")
    assert result["test"]["targets"][0]["deviance_loss"] == "poisson"
    (note,) = run_cli_json("predict", tmp_path / "m", path, "-o", tmp_path / "p.csv")["notes"]
    assert "for an exposure of 1" in note
    with pytest.raises(ValueError, match="exposure is 0 at row 0"):
        write_report(model, tmp_path / "r.html", table, table.claims, exposure=0)


def test_inputs_that_recur_by_chance_are_no_training_overlap(tmp_path):
    def write_rare_claims(seed):
        table = make_policies(100, seed)
        return write_csv(table.assign(age=table.age.round(1), claims=table.claims // 8), tmp_path)

    model_path = tmp_path / "m"
    options = "--target", "claims", "--drop", "policies", "--exposure", "years", "--holdout", "0"
    run_cli_json("fit", write_rare_claims(0), *options, "-o", model_path)
    assert not vacua.load(model_path).dataset_.has_replicates
    for seed, is_training_table in [(0, True), (1, False)]:
        evaluation = run_cli_json("evaluate", model_path, write_rare_claims(seed))["test"]
        assert evaluation["seen"] > 0.05
        assert evaluation["memorised"] == is_training_table


def test_single_claim_is_fitted_without_evaluation(tmp_path):
    path = write_csv(make_policies(20, 0).assign(claims=[1] + [0] * 19), tmp_path)
    options = "--target", "claims", "--loss", "poisson", *FACTOR_OPTIONS, "-o", tmp_path / "m"
    result = run_cli_json("fit", path, *options)
    assert result["test"] is None
    assert any("too few positive values" in note for note in result["notes"])


def test_each_target_has_a_deviance_and_quantiles(tmp_path):
    table = make_policies(40, 0).drop(columns="policies")
    table["cost"] = (table.claims * 100.5).mask(table.index < 5)
    path = write_csv(table, tmp_path)
    options = "--target", "claims", "--target", "cost", "--exposure", "years", "--holdout", "0.3"
    result = run_cli_json("fit", path, *options, "--loss", "tweedie", "-o", tmp_path / "m")
    assert all(target["scores"]["GLM"]["deviance"] > 0 for target in result["test"]["targets"])
    run_cli_json("predict", tmp_path / "m", path, "--quantiles", "0.95", "-o", tmp_path / "p.csv")
    actual = pd.read_csv(tmp_path / "p.csv")
    for name in ("prediction_claims", "prediction_cost"):
        np.testing.assert_allclose(actual[f"{name}_q0.95"], actual[f"{name}_upper"])
