"""Example predictions with their largest SHAP values, for the HTML report."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from vacua.distributed.partitions import take_rows
from vacua.explain import cells
from vacua.explain.context import ExplainerContext
from vacua.explain.shapley import ShapleyExplainer
from vacua.preprocessing.columns import UNSEEN_CODE
from vacua.preprocessing.schema import convert_to_table
from vacua.report import inspection
from vacua.report.anonymization import build_typical_rows
from vacua.report.feature_effects import get_output_label

_MAX_CANDIDATE_ROWS = 500
_MAX_CONTRIBUTIONS = 5
_SHAP_TOLERANCE = 0.05
_RARE_CATEGORY_LABEL = "(a rare value)"
_QUANTILES_BY_TITLE = {
    "A high prediction": 0.98,
    "A median prediction": 0.5,
    "A low prediction": 0.02,
}


def find_top_columns(shap_values: np.ndarray, count: int) -> np.ndarray:
    """Return the indices of the `count` largest absolute `shap_values` along the last axis."""
    return np.argsort(-np.abs(shap_values), axis=-1, kind="stable")[..., :count]


class Contribution(NamedTuple):
    """A column's name, its formatted value in one row, and its SHAP value there."""

    column: str
    cell: str
    shap_value: float


@dataclass(frozen=True)
class Example:
    """A prediction of `target`, as `base_value` plus the `contributions` plus the `remainder`."""

    title: str
    target: str
    base_value: float
    contributions: list[Contribution]
    remainder: float

    @property
    def prediction(self) -> float:
        """The predicted value or probability."""
        listed_total = sum(contribution.shap_value for contribution in self.contributions)
        return self.base_value + self.remainder + listed_total

    @property
    def bar_scale(self) -> float:
        """The largest absolute contribution, or 1 if all are zero."""
        magnitudes = [abs(contribution.shap_value) for contribution in self.contributions]
        return max([abs(self.remainder), *magnitudes]) or 1.0


class _ExampleSpec(NamedTuple):
    """Selects the candidate row at a quantile of the predictions of one explained output."""

    title: str
    output_position: int
    quantile: float


def build_examples(model: Any, outputs: tuple[int, ...], X: Any = None) -> list[Example]:
    """Explain up to three predictions.

    Args:
        model: A fitted estimator.
        outputs: The indices of the targets or classes to choose from.
        X: The rows to choose from. The default is typical profiles of the training rows.

    Returns:
        A high, a median and a low prediction of the first output. If `outputs` has several classes,
        a confident prediction of each of the most frequent ones instead.
    """
    is_multiclass = inspection.is_classifier(model) and len(outputs) > 1
    if not is_multiclass:
        outputs = outputs[:1]
    explainer: ShapleyExplainer = model._get_explainer(_create_explainer, outputs)
    context = explainer.context
    base_values = explainer.background.base_values

    if X is None:
        candidate_table = None
        candidate_rows = build_typical_rows(context)
    else:
        table = convert_to_table(X)
        candidate_indices = np.random.default_rng(0).permutation(len(table))[:_MAX_CANDIDATE_ROWS]
        candidate_table = take_rows(table, candidate_indices)
        candidate_rows = model.encoder_.parse_table(candidate_table)

    specs = _list_example_specs(base_values, is_multiclass)
    predictions = context.predict_outputs(candidate_rows)
    row_indices = np.array([_find_quantile_row(predictions, spec) for spec in specs])
    raw_rows = candidate_rows[row_indices]
    example_table = None if candidate_table is None else take_rows(candidate_table, row_indices)
    decoded_rows = cells.decode_table(model.encoder_, raw_rows, example_table)
    if X is None:
        is_rare = raw_rows[:, : decoded_rows.shape[1]] == UNSEEN_CODE
        decoded_rows = decoded_rows.astype(object)
        decoded_rows[is_rare & model.encoder_.text_mask] = _RARE_CATEGORY_LABEL
    all_shap_values = explainer.compute_values(raw_rows, _SHAP_TOLERANCE)

    examples = []
    for spec, row, row_shap_values in zip(specs, decoded_rows, all_shap_values, strict=True):
        shap_values = row_shap_values[:, spec.output_position]
        top_columns = [
            j for j in find_top_columns(shap_values, _MAX_CONTRIBUTIONS) if shap_values[j]
        ]
        if not top_columns:
            continue
        contributions = [
            Contribution(
                model.encoder_.columns[j].name, cells.format_cell(row[j]), float(shap_values[j])
            )
            for j in top_columns
        ]
        examples.append(
            Example(
                title=spec.title,
                target=str(get_output_label(model, outputs[spec.output_position])),
                base_value=float(base_values[spec.output_position]),
                contributions=contributions,
                remainder=float(np.delete(shap_values, top_columns).sum()),
            )
        )
    return examples


def _create_explainer(context: ExplainerContext) -> ShapleyExplainer:
    return ShapleyExplainer(context, use_surrogate=False)


def _list_example_specs(base_values: np.ndarray, is_multiclass: bool) -> list[_ExampleSpec]:
    if not is_multiclass:
        return [_ExampleSpec(title, 0, quantile) for title, quantile in _QUANTILES_BY_TITLE.items()]
    # A class's base value is its frequency, so this quantile is the median among its own rows.
    frequent_classes = np.argsort(-base_values, kind="stable")[: len(_QUANTILES_BY_TITLE)]
    return [
        _ExampleSpec("A confident prediction", int(k), 1 - base_values[k] / 2)
        for k in frequent_classes
    ]


def _find_quantile_row(predictions: np.ndarray, spec: _ExampleSpec) -> int:
    order = np.argsort(predictions[:, spec.output_position])
    return int(order[round(spec.quantile * (len(order) - 1))])
