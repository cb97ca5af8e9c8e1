"""Feature effects and interactions as sentences, for the HTML report and the terminal."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from vacua.explain import cells
from vacua.explain.ale import AleCurve, AleExplainer
from vacua.io.strings import make_printable, quote_text
from vacua.preprocessing.columns import UNSEEN_CODE, Column
from vacua.report import inspection
from vacua.report.anonymization import generalize_values
from vacua.report.formatting import format_change

_MAX_CATEGORIES = 12  # in a sentence or a plot
_EXTREME_CATEGORY_COUNT = 3  # of those, at each end; the others are the most frequent
_TAIL_FRACTION = 0.01  # of the rows at each end of a column, which a sentence ignores
# A curve is monotonic if its ends differ by this fraction of its range.
_MONOTONIC_RANGE_FRACTION = 0.85
# A jump covers at least this fraction of a curve's range, within at most this fraction of the rows.
_MIN_JUMP_RANGE_FRACTION = 0.35
_MAX_JUMP_ROW_FRACTION = 0.08
# A group's curve is weak if its range is below this fraction of the strongest group's range.
_WEAK_RANGE_FRACTION = 0.5
_MAX_GROUPS = 4  # in a plot
_MIN_GROUP_FRACTION = 0.05  # of the size of the largest group
_MAX_INTERACTIONS = 3
_MIN_INTERACTION_STRENGTH = 0.05


@dataclass(frozen=True)
class EffectSummary:
    """The effect of one column, alone or within groups of another.

    Attributes:
        column: The name of the column.
        target: The target or class that the column affects most.
        sentence: A description of the effect.
        frame: The curves to plot, as from the estimator's `effect`, or None.
        by: For an interaction, the name of the column that defines the groups.
        strength: For an interaction, its strength in standard deviations of the prediction.
        has_clear_contrast: Whether the groups differ in a way that the sentence shows.
    """

    column: str
    target: Any
    sentence: str
    frame: pd.DataFrame | None = None
    by: str | None = None
    strength: float = 0.0
    has_clear_contrast: bool = False


def select_outputs(model: Any, positive_index: int | None) -> tuple[int, ...]:
    """Return the indices of the targets or classes of `model` to explain.

    For a classifier this is the class `positive_index`, or else the model's positive class, or else
    the default one of two classes. Otherwise it is all of them.
    """
    if not inspection.is_classifier(model):
        return tuple(range(len(inspection.get_target_names(model))))
    if positive_index is None:
        positive_index = model.rule_.positive
    if positive_index is not None:
        return (positive_index,)
    if len(model.classes_) != 2:
        return tuple(range(len(model.classes_)))
    frequency = np.average(model.dataset_.y[:, 0], weights=model.dataset_.weights)
    return (inspection.select_default_positive_class(frequency),)


def get_output_label(model: Any, output: int) -> Any:
    """Return the class or the target name of `model` at the index `output`."""
    if inspection.is_classifier(model):
        return model.classes_[output]
    return inspection.get_target_names(model)[output]


class EffectDescriber:
    """Describes the accumulated local effects of `model` on the targets or classes `outputs`.

    Rare numbers are rounded. Rare categories are left out, unless `names_rare_categories`.
    """

    def __init__(
        self, model: Any, outputs: tuple[int, ...], names_rare_categories: bool = False
    ) -> None:
        self._model = model
        self._names_rare_categories = names_rare_categories
        self._outputs = outputs
        self._is_classifier = inspection.is_classifier(model)
        self._columns: list[Column] = model.encoder_.columns
        self._column_indices = {column.name: j for j, column in enumerate(self._columns)}

    def describe_column(self, name: str, with_frame: bool = False) -> EffectSummary:
        """Return the effect of the column `name`, with a frame to plot only if `with_frame`."""
        j = self._column_indices[name]
        column = self._columns[j]
        output = self._find_most_affected_output(j)
        if with_frame:
            curve = self._get_explainer((output,)).get_global_curve(j, with_band=True)
        else:
            # This curve is cached if it was needed to choose the output.
            curve = self._get_explainer(self._outputs).get_global_curve(j, with_band=False)
            curve = replace(curve, effects=curve.effects[:, [self._outputs.index(output)]])
        shown_curve = self._select_categories(j, curve, _MAX_CATEGORIES, _EXTREME_CATEGORY_COUNT)
        if len(shown_curve.values) >= min(len(curve.values), 2):
            phrase = self._describe_curve(column, shown_curve)
            frame = shown_curve.to_frame(column, 0) if with_frame else None
        else:
            change = self._format_change(np.ptp(curve.effects))
            phrase = (
                f"varies by {change} with {quote_text(name)}, whose values are too rare to show"
            )
            frame = None
        return EffectSummary(
            column=name,
            target=get_output_label(self._model, output),
            sentence=f"The {self._describe_output(output)} {phrase}.",
            frame=frame,
        )

    def describe_interactions(self) -> list[EffectSummary]:
        """Return the strongest interactions, each as one column's effect by groups of the other."""
        target = None
        if self._is_classifier and len(self._outputs) == 1:
            target = self._model.classes_[self._outputs[0]]
        pairs = self._model.interactions(target=target)[:_MAX_INTERACTIONS]
        return [
            self._describe_pair(first, second, strength)
            for first, second, strength in pairs.itertuples(index=False)
            if strength >= _MIN_INTERACTION_STRENGTH
        ]

    def _get_explainer(self, outputs: tuple[int, ...]) -> AleExplainer:
        return self._model._get_explainer(AleExplainer, outputs)

    def _find_most_affected_output(self, j: int) -> int:
        """Return the output on which column j has the largest mean absolute effect."""
        if len(self._outputs) == 1:
            return self._outputs[0]
        curve = self._get_explainer(self._outputs).get_global_curve(j, with_band=False)
        mean_effects = curve.weight_fractions @ np.abs(curve.effects)
        if not self._is_classifier:
            mean_effects = (
                mean_effects / self._model.dataset_.target_scaler.scale[list(self._outputs)]
            )
        return self._outputs[int(mean_effects.argmax())]

    def _describe_pair(self, first: str, second: str, strength: float) -> EffectSummary:
        raw_rows = self._get_explainer(self._outputs).context.raw_rows

        def compute_axis_priority(j: int) -> tuple[bool, bool, int]:
            value_count = len(np.unique(raw_rows[:, j]))
            kind = self._columns[j].kind
            is_ordered = kind != "text" and value_count > 2
            is_continuous = kind == "number" and value_count > 4
            return is_ordered, is_continuous, value_count

        # The more nearly continuous column goes on the axis, and the other defines the groups.
        group_index, axis_index = sorted(
            (self._column_indices[second], self._column_indices[first]), key=compute_axis_priority
        )
        column = self._columns[axis_index]
        group_name = self._columns[group_index].name
        output = self._find_most_affected_output(axis_index)
        summary = EffectSummary(
            column=column.name,
            target=get_output_label(self._model, output),
            sentence="",
            by=group_name,
            strength=strength,
        )
        curves = self._compute_group_curves(output, axis_index, group_index)
        if len(curves) < 2:  # as when the two columns seldom both have a value
            return summary

        effects = {
            label: _trim_tails(column, curve).effects[:, 0] for label, curve in curves.items()
        }
        ranges = {label: np.ptp(values) for label, values in effects.items()}
        weakest, *_, strongest = sorted(ranges, key=lambda label: ranges[label])
        is_weak = ranges[weakest] < _WEAK_RANGE_FRACTION * ranges[strongest]
        is_opposed = _detect_trend(effects[weakest]) * _detect_trend(effects[strongest]) < 0
        if is_weak and ranges[weakest]:
            weakest_phrase = f"changes by only {self._format_change(ranges[weakest])}"
        else:
            weakest_phrase = self._describe_curve(column, curves[weakest])
        strongest_phrase = self._describe_curve(column, curves[strongest])
        sentence = (
            f"Where {quote_text(group_name)} is {make_printable(strongest, 40)}, "
            f"the {self._describe_output(output)} {strongest_phrase}. "
            f"Where it is {make_printable(weakest, 40)}, "
            f"the {'probability' if self._is_classifier else 'prediction'} {weakest_phrase}."
        )
        frames = [curve.to_frame(column, 0).assign(by=label) for label, curve in curves.items()]
        return replace(
            summary,
            sentence=sentence,
            frame=pd.concat(frames),
            has_clear_contrast=bool(is_weak or is_opposed),
        )

    def _compute_group_curves(
        self, output: int, axis_index: int, group_index: int
    ) -> dict[str, AleCurve]:
        """Return one column's curve in each of the largest groups of another, by group label."""
        explainer = self._get_explainer((output,))
        group_values = explainer.context.raw_rows[:, group_index]
        observed_rows = explainer.find_observed_rows(axis_index)
        groups = explainer.split_rows_by_column(group_index, observed_rows)
        groups = sorted(groups, key=len)[-_MAX_GROUPS:]
        groups = [rows for rows in groups if len(rows) >= len(groups[-1]) * _MIN_GROUP_FRACTION]
        curves = {}
        for rows in sorted(groups, key=lambda rows: group_values[rows[0]]):
            limits = np.array([group_values[rows].min(), group_values[rows].max()])
            if not self._find_disclosed_values(group_index, limits).all():
                continue
            limits = generalize_values(self._model.ensemble_, group_index, limits)
            curve = explainer.compute_curve(axis_index, rows)
            # Groups have different extremes, and their curves must share most categories.
            curve = self._select_categories(
                axis_index, curve, _MAX_CATEGORIES // 2, extreme_count=0
            )
            if len(curve.values):
                curves[cells.format_range(self._columns[group_index], limits)] = curve
        return curves

    def _find_disclosed_values(self, j: int, values: np.ndarray) -> np.ndarray:
        """Return a mask of the raw `values` of column j that may be shown, if only rounded."""
        if self._names_rare_categories or self._columns[j].kind != "text":
            return np.ones(len(values), bool)
        return generalize_values(self._model.ensemble_, j, values) != UNSEEN_CODE

    def _select_categories(
        self, j: int, curve: AleCurve, max_count: int, extreme_count: int
    ) -> AleCurve:
        """Keep `max_count` categories: `extreme_count` at each end, and then the most frequent."""
        if self._columns[j].kind != "text":
            return curve
        curve = curve[self._find_disclosed_values(j, curve.values)]
        by_effect = np.argsort(curve.effects[:, 0], kind="stable")
        by_frequency = np.argsort(-curve.weight_fractions, kind="stable")
        by_priority = np.r_[
            by_effect[:extreme_count], by_effect[::-1][:extreme_count], by_frequency
        ]
        return curve[np.sort(pd.unique(by_priority)[:max_count])]

    def _describe_output(self, output: int) -> str:
        label = quote_text(get_output_label(self._model, output))
        if self._is_classifier:
            return f"probability of {label}"
        return f"prediction of {label}" if len(self._outputs) > 1 else "prediction"

    def _format_change(self, change: float) -> str:
        return format_change(abs(change), self._is_classifier)

    def _describe_curve(self, column: Column, curve: AleCurve) -> str:
        """Return a phrase on the curve's shape, such as "rises by 3 as 'x' goes from 0 to 1"."""
        curve = _trim_tails(column, curve)
        effects = curve.effects[:, 0]
        name = quote_text(column.name)
        if not np.ptp(effects):
            return f"does not change with {name}"

        labels = self._format_values(column, curve.values)
        lowest, highest = labels[effects.argmin()], labels[effects.argmax()]
        effect_range = self._format_change(np.ptp(effects))
        if column.kind == "text":
            return f"is {effect_range} higher when {name} is {highest} than when it is {lowest}"
        trend = _detect_trend(effects)
        if not trend:
            return (
                f"is highest when {name} is about {highest}, and {effect_range} lower at {lowest}"
            )

        verb, noun = ("rises", "jump") if trend > 0 else ("falls", "drop")
        total_change = self._format_change(effects[-1] - effects[0])
        phrase = f"{verb} by {total_change} as {name} goes from {labels[0]} to {labels[-1]}"
        jump = _find_jump(curve.weight_fractions, trend * effects)
        if jump is None:
            return phrase
        start, stop = jump
        jump_size = self._format_change(effects[stop] - effects[start])
        return f"{phrase}, with a {noun} of {jump_size} between {labels[start]} and {labels[stop]}"

    def _format_values(self, column: Column, values: np.ndarray) -> list[str]:
        if column.kind == "text":
            return [
                cells.MISSING_LABEL
                if category is None
                else quote_text(make_printable(category, 30))
                for category in cells.decode_column(column, values)
            ]
        values = generalize_values(self._model.ensemble_, self._column_indices[column.name], values)
        return [cells.format_cell(cell) for cell in cells.decode_column(column, values)]


def _detect_trend(effects: np.ndarray) -> int:
    """Return 1 for a curve that mostly rises, −1 for one that mostly falls, and otherwise 0."""
    total_change = effects[-1] - effects[0]
    if abs(total_change) >= _MONOTONIC_RANGE_FRACTION * np.ptp(effects):
        return int(np.sign(total_change))
    return 0


def _trim_tails(column: Column, curve: AleCurve) -> AleCurve:
    """Drop the sparsely populated ends of the curve of a numeric or date column."""
    upper_quantiles = curve.weight_fractions.cumsum()
    lower_quantiles = upper_quantiles - curve.weight_fractions
    is_central = (upper_quantiles > _TAIL_FRACTION) & (lower_quantiles < 1 - _TAIL_FRACTION)
    if column.kind == "text" or is_central.sum() <= 1:
        return curve
    return curve[np.flatnonzero(is_central)]


def _find_jump(weight_fractions: np.ndarray, effects: np.ndarray) -> tuple[int, int] | None:
    """Return the start and stop indices of the steepest jump of a rising curve, if it has one.

    The first and last points are excluded, because a jump there is only a long tail.
    """
    quantiles = (weight_fractions.cumsum() - weight_fractions / 2)[1:-1]
    interior_effects = effects[1:-1]
    rises = interior_effects - interior_effects[:, None]
    widths = quantiles - quantiles[:, None]
    is_large = rises >= _MIN_JUMP_RANGE_FRACTION * np.ptp(effects)
    is_narrow = (widths > 0) & (widths <= _MAX_JUMP_ROW_FRACTION)
    starts, stops = np.nonzero(is_large & is_narrow)
    if not len(starts):
        return None
    steepest = np.argmax(rises[starts, stops] / widths[starts, stops])
    return int(starts[steepest]) + 1, int(stops[steepest]) + 1
