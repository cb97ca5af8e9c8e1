"""An evaluation record as sentences and tables, for the terminal, the HTML report and Jupyter.

`assessment` builds the records. An `evaluation` covers all targets, and its "targets" list holds a
`target` record for each. Records in model files of format 1 lack confidence intervals, significance
tests and the decision analysis, and are summarized without them.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from vacua.io.strings import format_count, format_list, quote_text
from vacua.report.formatting import format_number, format_percent

# The keys under "scores" of the model, and of the baselines that ignore the inputs.
MODEL_NAME = "vacua"
MEAN_BASELINE = "training mean"
PRIOR_BASELINE = "class frequencies"
CONSTANT_BASELINES = MEAN_BASELINE, PRIOR_BASELINE
GLM_BASELINE = "GLM"
SEASONAL_BASELINE = "seasonal naive"

_SPLIT_DESCRIPTIONS = {
    "random": "held out at random",
    "group": "held out in whole groups",
    "time": "held out as the latest",
    "given": "given as a test set",
}
_LOSS_LABELS = {"poisson": "Poisson", "gamma": "gamma", "tweedie": "Tweedie"}
_METRIC_LABELS = {
    "deviance": "deviance",
    "rmse": "RMSE",
    "mae": "MAE",
    "r2": "R2",
    "cost": "cost per row",
    "auc": "AUC",
    "average_precision": "average precision",
    "accuracy": "accuracy",
    "balanced_accuracy": "balanced accuracy",
    "brier": "Brier score",
    "log_loss": "log loss",
}
_OUTCOME_PHRASES = {
    "better": "better than",
    "worse": "worse than",
    "close": "not significantly different from",
}
_MIN_OVERCONFIDENCE = 0.02  # less is of no consequence, even if it is significant

type Record = Mapping[str, Any]
type NumberFormatter = Callable[[float], str]


class TextTable(NamedTuple):
    """A table of formatted cells."""

    title: str
    header: list[str]
    rows: list[list[str]]


def describe_test_set(evaluation: Record) -> str:
    """Return a phrase with the number of test rows in `evaluation`, and how they were split off."""
    text = f"{format_count(evaluation['rows'], 'row')} {_SPLIT_DESCRIPTIONS[evaluation['split']]}"
    fold_count = evaluation.get("folds", 1)
    total_fold_count = evaluation.get("folds_dealt", 1)
    if 1 < fold_count < total_fold_count:
        text += f", in {fold_count} of {total_fold_count} folds"
    elif fold_count > 1:
        text += f", in {fold_count} folds"
    return f"{text}, with weights" if evaluation.get("weighted") else text


def _format_interval(record: Record, metric: str, formatter: NumberFormatter) -> str:
    """Return the metric's confidence interval, or "" if the record has none."""
    bounds = record.get(f"{metric}_range") or ()
    return " to ".join(map(formatter, bounds))


def format_with_interval(record: Record, metric: str, formatter: NumberFormatter) -> str:
    """Return the `metric` in `record`, with any confidence interval in parentheses."""
    value = formatter(record[metric])
    interval = _format_interval(record, metric, formatter)
    return f"{value} ({interval})" if interval else value


def select_formatter(metric: str, scores: Record) -> NumberFormatter:
    """Return a format that gives the metric the same number of decimals for every model."""
    if metric in ("accuracy", "balanced_accuracy"):
        return "{:.1%}".format
    if metric not in ("deviance", "rmse", "mae", "cost"):
        return "{:z.3f}".format
    reference_metric = "mae" if metric == "rmse" else metric
    values = [model_scores[reference_metric] for model_scores in scores.values()]
    smallest_value = min((value for value in values if value is not None), default=0) or 1
    if not 1e-4 < smallest_value < 1e12:
        return "{:.3g}".format
    digit_count = 4 if metric == "deviance" else 3  # most of a deviance is noise
    decimals = max(digit_count - 1 - math.floor(math.log10(smallest_value)), 0)
    return lambda value: f"{value:,.{decimals}f}"


def has_confidence_intervals(target: Record) -> bool:
    """Return whether any of the model's metrics in the `target` record has an interval."""
    model_scores = target["scores"][MODEL_NAME]
    return any(model_scores.get(f"{metric}_range") for metric in _METRIC_LABELS)


def _get_baseline_scores(target: Record) -> dict[str, Record]:
    return {name: scores for name, scores in target["scores"].items() if name != MODEL_NAME}


def build_metric_table(target: Record) -> TextTable:
    """Return a row for each metric in the `target` record, the main metric first."""
    model_scores = target["scores"][MODEL_NAME]
    baseline_scores = _get_baseline_scores(target)
    metrics = [
        metric
        for metric in _METRIC_LABELS
        if any(scores.get(metric) is not None for scores in target["scores"].values())
    ]
    metrics.sort(key=lambda metric: metric != target.get("main_measure"))
    has_intervals = has_confidence_intervals(target)

    header = ["", MODEL_NAME]
    if has_intervals:
        header.append("95% confidence interval")
    header += baseline_scores

    rows = []
    for metric in metrics:
        formatter = select_formatter(metric, target["scores"])
        values = [scores[metric] for scores in (model_scores, *baseline_scores.values())]
        cells = ["undefined" if value is None else formatter(value) for value in values]
        if has_intervals:
            cells.insert(1, _format_interval(model_scores, metric, formatter))
        rows.append([_METRIC_LABELS[metric], *cells])
    return TextTable("Metrics", header, rows)


def describe_main_metric(target: Record) -> str:
    """Return a sentence or two on the metric that best suits the `target` record."""
    model_scores = target["scores"][MODEL_NAME]
    if "accuracy" in model_scores:
        return _describe_classification_metric(target)
    if _has_deviance(target):
        return _describe_deviance(target)
    mae = format_with_interval(model_scores, "mae", select_formatter("mae", target["scores"]))
    text = f"Predictions of {target['name']} have a mean absolute error (MAE) of {mae}"
    if model_scores["r2"] is None:
        return f"{text}."
    if model_scores["r2"] <= 0:
        return f"{text}, and are no better than the mean of the test rows."
    return f"{text}, and explain {format_percent(model_scores['r2'])} of its variance."


def _has_deviance(target: Record) -> bool:
    return target["scores"][MODEL_NAME].get("deviance") is not None


def _describe_deviance(target: Record) -> str:
    scores = target["scores"]
    formatter = select_formatter("deviance", scores)
    value = format_with_interval(scores[MODEL_NAME], "deviance", formatter)
    loss = _LOSS_LABELS[target["deviance_loss"]]
    text = f"Predictions of {target['name']} have a mean {loss} deviance of {value}"
    glm_deviance = scores[GLM_BASELINE]["deviance"]
    if glm_deviance is None:
        return f"{text}."
    return f"{text}, against {formatter(glm_deviance)} for a generalized linear model (GLM)."


def _describe_classification_metric(target: Record) -> str:
    scores = target["scores"]
    metric = target.get("main_measure", "accuracy")
    formatter = select_formatter(metric, scores)
    value = format_with_interval(scores[MODEL_NAME], metric, formatter)
    if metric == "cost":
        baseline_cost = formatter(scores[PRIOR_BASELINE]["cost"])
        return (
            f"Misclassifications cost {value} per row, against {baseline_cost} for predicting one "
            "class for all rows."
        )
    if metric == "auc":
        label = quote_text(target["positive"]["class"])
        text = f"The model ranks {label} above the rest with an AUC of {value}; chance gives 0.5."
        return f"{text} {_describe_top_recall(target)}".rstrip()

    if metric == "balanced_accuracy":
        text = f"The balanced accuracy (mean recall over the classes) is {value}."
    else:
        text = f"The accuracy on the test rows is {value}."
    majority = target.get("commonest")
    if majority:
        text += (
            f" Always predicting {quote_text(majority['class'])} has an accuracy of "
            f"{majority['share']:.1%}."
        )
    return text


def _describe_top_recall(target: Record) -> str:
    """Return a sentence on the recall in the top 10% of the rows, or the base rate if higher."""
    positive = target["positive"]
    operating_points = [point for point in target["thresholds"] if 0 < point["flagged"] < 1]
    if not operating_points:
        return ""
    top_fraction = max(positive["share"], 0.1)
    nearest = min(operating_points, key=lambda point: abs(point["flagged"] - top_fraction))
    recall = format_with_interval(nearest, "recall", format_percent)
    return (
        f"The top {format_percent(nearest['flagged'])} of the rows by probability contain "
        f"{recall} of all {quote_text(positive['class'])}."
    )


def _is_classification(target: Record) -> bool:
    return "confidence" in target


def _get_default_comparison_metric(target: Record) -> str:
    if _has_deviance(target):
        return "deviance"
    return "brier" if _is_classification(target) else "mae"


def _get_comparison_outcomes(target: Record) -> dict[str, dict[str, str]]:
    """Return, by baseline and metric, whether the model is "better", "worse" or "close"."""
    outcomes = {}
    for name, scores in _get_baseline_scores(target).items():
        if "verdicts" in scores:
            outcomes[name] = scores["verdicts"]
            continue
        # A record of format 1 has only the z-score of one metric.
        z_score = scores["lead_in_standard_errors"]
        if z_score > 2:
            outcome = "better"
        elif z_score < -2:
            outcome = "worse"
        else:
            outcome = "close"
        outcomes[name] = {_get_default_comparison_metric(target): outcome}
    return outcomes


def describe_baseline_comparison(target: Record) -> str:
    """Return a sentence on which baselines in the `target` record differ significantly."""
    metric = target.get("main_measure")
    if metric not in ("auc", "cost"):
        metric = _get_default_comparison_metric(target)
    outcomes = _get_comparison_outcomes(target)
    clauses = []
    for outcome, phrase in _OUTCOME_PHRASES.items():
        names = [name for name in outcomes if outcomes[name].get(metric) == outcome]
        if names:
            clauses.append(f"{phrase} {_join_with_and(list(map(_describe_baseline, names)))}")
    if not clauses:
        return f"No baseline has a {_METRIC_LABELS[metric]} to compare with."
    return f"By {_METRIC_LABELS[metric]}, the model is {'; '.join(clauses)}."


def _describe_baseline(name: str) -> str:
    return f"the {name} forecast" if name == SEASONAL_BASELINE else f"the {name}"


def _join_with_and(items: Sequence[str]) -> str:
    if len(items) == 1:
        return items[0]
    return f"{', '.join(items[:-1])} and {items[-1]}"


def describe_calibration(target: Record) -> str:
    """Return a sentence on the interval coverage or the confidence in the `target` record."""
    if not _is_classification(target):
        coverage = format_with_interval(target, "coverage_90", "{:.0%}".format)
        return f"The 90% prediction intervals have a coverage of {coverage}."
    confidence = target["confidence"]
    if "overconfidence" in target:
        # The recorded accuracy depends on the decision threshold, if there is one.
        accuracy = confidence - target["overconfidence"]
    else:
        accuracy = target["scores"][MODEL_NAME]["accuracy"]
    return (
        f"Calibration: the most probable class has a mean probability of {confidence:.1%}, "
        f"and is correct in {accuracy:.1%} of the rows."
    )


def list_warnings(evaluation: Record) -> list[str]:
    """Return a sentence for each weakness of the model in `evaluation` that is beyond chance."""
    has_multiple_targets = len(evaluation["targets"]) > 1
    messages = []
    for target in evaluation["targets"]:
        prefix = f"For {quote_text(target['name'])}: " if has_multiple_targets else ""
        for check in (_check_baselines, _check_calibration, _check_threshold):
            messages += [prefix + message for message in check(target)]
    return messages


def _check_baselines(target: Record) -> list[str]:
    messages = []
    if "deviance_loss" in target and not _has_deviance(target):
        messages.append(
            "The model's deviance is undefined, as some predictions are not positive. "
            f"--loss {target['deviance_loss']} keeps them positive."
        )
    for name, outcomes in _get_comparison_outcomes(target).items():
        if _has_deviance(target):  # MAE rewards a skewed target's median, and not its mean
            outcomes = {metric: outcomes[metric] for metric in outcomes if metric != "mae"}
        worse_metrics = [
            _METRIC_LABELS[metric] for metric in outcomes if outcomes[metric] == "worse"
        ]
        if worse_metrics:
            baseline = _describe_baseline(name)
            messages.append(
                f"The model is worse than {baseline} by {_join_with_and(worse_metrics)}."
            )
        elif name in CONSTANT_BASELINES and "better" not in outcomes.values():
            messages.append(f"The model is not significantly better than the {name}.")
    return messages


def _check_calibration(target: Record) -> list[str]:
    coverage_bounds = target.get("coverage_90_range")
    if coverage_bounds and coverage_bounds[1] < 0.9:
        return [f"The prediction intervals are too narrow. {describe_calibration(target)}"]
    overconfidence_bounds = target.get("overconfidence_range")
    if overconfidence_bounds and overconfidence_bounds[0] > _MIN_OVERCONFIDENCE:
        return [f"The model is overconfident. {describe_calibration(target)}"]
    return []


def _check_threshold(target: Record) -> list[str]:
    operating_points = target.get("thresholds", ())
    if not any(point["in_use"] and not point["flagged"] for point in operating_points):
        return []
    label = quote_text(target["positive"]["class"])
    return [
        f"The model predicted {label} for no test row. To flag the most probable rows, give "
        "--positive with a lower --threshold or a higher --false-negative-cost."
    ]


def describe_training_overlap(fraction: float) -> str:
    """Return the warning that this `fraction` of the test rows are training rows."""
    return (
        f"{format_percent(fraction)} of the test rows were in the training table. The model has "
        "memorized them, so these metrics are optimistic."
    )


def describe_unseen_classes(labels: Sequence[str]) -> str:
    """Return the warning that the classes `labels` are in the test set but not the training set."""
    subject = (
        f"class {format_list(labels)} is"
        if len(labels) == 1
        else f"classes {format_list(labels)} are"
    )
    return f"The {subject} new to the tested model, so those rows count as misclassified."


def describe_decision_rule(rule: Record) -> str:
    """Return a sentence on how the serialized decision `rule` maps probabilities to a class."""
    if rule["threshold"] is None:
        return "The model predicts the most probable class."
    text = (
        f"The model predicts {quote_text(rule['positive'])} at a probability threshold of "
        f"{rule['threshold']:.4g}"
    )
    if not rule["costs"]:
        return f"{text}."
    false_positive, false_negative = (format_number(cost, 6) for cost in rule["costs"])
    return f"{text}: a false positive costs {false_positive}, a false negative {false_negative}."
