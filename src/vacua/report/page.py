"""The report on a fitted model: one HTML page that needs no network and runs no script."""

import os
from collections.abc import Callable
from typing import Any

import numpy as np

from vacua.estimators.losses import check_row_values
from vacua.io.atomic import replace_atomically
from vacua.io.row_factors import RowFactors
from vacua.preprocessing.errors import RowError
from vacua.report import figures, inspection, projection_figures
from vacua.report.assessment import evaluate_model
from vacua.report.examples import build_examples
from vacua.report.feature_effects import EffectDescriber, select_outputs
from vacua.report.notebook import build_summary_context, render_template
from vacua.report.rays import trace_component_rays

_MAX_TARGETS = 4
_MAX_PLOTTED_EFFECTS = 6
_MIN_PLOTTED_IMPORTANCE = 0.005


def write_report(
    model: Any,
    path: str | os.PathLike[str],
    X: Any = None,
    y: Any = None,
    progress: Callable[[str, float], None] = lambda stage, fraction: None,
    positive: int | None = None,
    *,
    sample_weight: Any = None,
    exposure: Any = None,
) -> None:
    """Write the HTML report on a fitted estimator.

    Args:
        model: The fitted estimator.
        path: The file to write. It is replaced atomically.
        X: Test inputs that the model was not fitted on. Without them, the report shows the
            evaluation that `vacua fit` stored in the model, if there is one.
        y: The true targets of X.
        progress: Called with the name of each stage and the fraction completed.
        positive: The index in `classes_` of the class to report on for X and y. The default is the
            model's `pos_label`.
        sample_weight: The positive weight of each row of X in the metrics.
        exposure: For a regressor, the positive exposure over which each row's y is a total.

    Raises:
        ValueError: If only one of X and y is given, y does not match X and the model, or a weight
            or an exposure is not positive.
    """
    context = build_summary_context(model)
    if (X is None) != (y is None):
        raise ValueError("Give both X and y to evaluate the model, or neither.")
    if X is not None:
        progress("Evaluating", 0.05)
        factors = RowFactors(
            weights=_check_positive_values("sample_weight", sample_weight, len(X)),
            exposures=_check_positive_values("exposure", exposure, len(X)),
        )
        context["evaluation"] = evaluate_model(model, X, y, positive, factors)
    evaluation = context["evaluation"]

    progress("Computing explanations", 0.1)
    outputs = select_outputs(model, inspection.get_evaluated_class_index(model, evaluation))
    describer = EffectDescriber(model, outputs)
    effects = [
        describer.describe_column(name, with_frame=True)
        for name, importance in context["importances"][:_MAX_PLOTTED_EFFECTS]
        if importance >= _MIN_PLOTTED_IMPORTANCE
    ]
    interactions = describer.describe_interactions()
    examples = build_examples(model, outputs, X) if context["importances"] else []

    progress("Plotting", 0.6)
    is_classifier = inspection.is_classifier(model)
    with figures.use_report_style():
        context |= _render_evaluation_figures(evaluation)
        context["effects"] = [
            (effect, figures.render_effect(effect, is_classifier)) for effect in effects
        ]
        context["interactions"] = [
            (pair, figures.render_effect(pair, is_classifier)) for pair in interactions
        ]
        context["projection_figures"] = projection_figures.render_projections(model, _MAX_TARGETS)
        progress("Tracing the landscape", 0.7)
        context["rays"] = [(ray, figures.render_ray(ray)) for ray in trace_component_rays(model)]

    formula_terms = [term for direction in context["directions"] for term in direction.main_terms]
    context |= {
        "examples": examples,
        "examples_are_profiles": X is None,
        "current_rule": model.rule_.to_dict(model.classes_) if is_classifier else None,
        "components": inspection.summarize_components(model),
        "leaky_columns": inspection.get_fit_record(model).get("give_aways", []),
        "has_indicator_terms": any("=" in term.feature_name for term in formula_terms),
    }
    page = render_template("page.html", context)
    with replace_atomically(path) as temporary_path:
        temporary_path.write_text(page, encoding="utf-8")


def _check_positive_values(name: str, values: Any, row_count: int) -> np.ndarray | None:
    if values is None:
        return None
    numbers = check_row_values(name, values, row_count)
    if not numbers.all():
        raise RowError(f"{name} is 0 at row", numbers.argmin(), ". Leave such rows out.")
    return numbers


def _render_evaluation_figures(evaluation: dict[str, Any] | None) -> dict[str, Any]:
    """Return the template variables that hold the figures of an evaluation record."""
    targets = evaluation["targets"][:_MAX_TARGETS] if evaluation else []
    has_gains = bool(targets and targets[0].get("thresholds"))
    return {
        "evaluated_targets": [
            (target, [figures.render_accuracy(target), figures.render_calibration(target)])
            for target in targets
        ],
        "gains_figure": figures.render_gains(targets[0]) if has_gains else None,
    }
