"""The owner of all cached explanation work for one fitted ensemble."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd

from vacua.backends import require_memory
from vacua.ensemble.ensemble import Ensemble
from vacua.explain import Explanation, cells
from vacua.explain.context import ExplainerContext
from vacua.explain.contributions import Contributions
from vacua.io.strings import quote_text
from vacua.solvers.sampling_error import SamplingError

_MAX_CACHED_SELECTIONS = 8
_BYTES_PER_SHAPLEY_VALUE = 48


@dataclass(frozen=True)
class OutputSelection:
    """The targets or classes to explain.

    Attributes:
        indices: Their indices among the ensemble's targets or classes.
        names: Their names, in the same order.
        class_weights: Factors on the probabilities of all classes, or None.
    """

    indices: tuple[int, ...]
    names: list[Any]
    class_weights: np.ndarray | None


@dataclass(frozen=True)
class _CacheEntry:
    """The context of one output selection, and the result of each factory on it."""

    context: ExplainerContext
    results: dict[Callable[[ExplainerContext], Any], Any] = field(default_factory=dict)


class ModelExplainer:
    """Computes the importances, feature effects, interactions and Shapley values of an ensemble.

    All work is done on first use, and cached for the last few output selections. Its modules are
    imported then too, so that a process that only predicts does not load them. A pickle holds the
    ensemble and its global explanation, and none of the other caches.

    Args:
        ensemble: The fitted ensemble.
        explanation: Its global explanation, if that is already known.

    Attributes:
        cached_explanation: The global explanation, or None until it is computed.
    """

    def __init__(self, ensemble: Ensemble, explanation: Explanation | None = None) -> None:
        self.ensemble = ensemble
        self.cached_explanation = explanation
        self._entries: dict[tuple[tuple[int, ...], bytes | None], _CacheEntry] = {}
        self._sampling_errors: dict[int, SamplingError] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.ensemble, self.cached_explanation)

    @property
    def explanation(self) -> Explanation:
        """The ensemble's importances, directions and parts."""
        if self.cached_explanation is None:
            self.cached_explanation = Explanation.from_ensemble(self.ensemble)
        return self.cached_explanation

    def get_or_create[Result](
        self, factory: Callable[[ExplainerContext], Result], outputs: OutputSelection
    ) -> Result:
        """Return the cached result of `factory` on the context of these `outputs`."""
        entry = self._get_entry(outputs)
        if factory not in entry.results:
            entry.results[factory] = factory(entry.context)
        return entry.results[factory]

    def _get_entry(self, outputs: OutputSelection) -> _CacheEntry:
        weights = outputs.class_weights
        key = outputs.indices, None if weights is None else weights.tobytes()
        if key not in self._entries:
            context = ExplainerContext(
                ensemble=self.ensemble,
                importances=self.explanation.importances,
                outputs=np.array(outputs.indices),
                class_weights=weights,
                sampling_errors=self._sampling_errors,
            )
            while len(self._entries) >= _MAX_CACHED_SELECTIONS:
                oldest_key = next(iter(self._entries))
                del self._entries[oldest_key]
            self._entries[key] = _CacheEntry(context)
        return self._entries[key]

    def compute_effects(
        self, column_index: int, by_index: int | None, outputs: OutputSelection, level: float
    ) -> pd.DataFrame:
        """Return the accumulated local effects of one input column, as the estimators' `effect`.

        Args:
            column_index: The column whose effect to compute.
            by_index: Another column, by which to group the training rows, or None.
            outputs: The targets or classes to compute a curve for.
            level: The confidence level of the band.

        Raises:
            ValueError: If no training row has a value in both columns.
        """
        from vacua.explain.ale import AleExplainer

        explainer = self.get_or_create(AleExplainer, outputs)
        columns = self.ensemble.encoder.columns
        row_groups = [explainer.find_observed_rows(column_index)]
        if by_index is not None:
            row_groups = explainer.split_rows_by_column(by_index, row_groups[0])
        if not any(len(row_indices) for row_indices in row_groups):
            names = [quote_text(columns[j].name) for j in (column_index, by_index) if j is not None]
            raise ValueError(f"No training row has a value in {' and '.join(names)}.")

        frames = []
        for row_indices in row_groups:
            curve = explainer.compute_curve(column_index, row_indices)
            for output_position, output_name in enumerate(outputs.names):
                frame = curve.to_frame(columns[column_index], output_position, level)
                if by_index is not None:
                    by_values = self.ensemble.dataset.raw_rows[row_indices, by_index]
                    frame["by"] = cells.format_range(columns[by_index], by_values)
                if len(outputs.names) > 1:
                    frame["target"] = output_name
                frames.append(frame)
        return pd.concat(frames, ignore_index=True)

    def compute_interactions(self, outputs: OutputSelection) -> pd.DataFrame:
        """Return the pairs of columns, strongest first, with their strengths in these `outputs`."""
        from vacua.explain.interactions import compute_interaction_strengths

        column_pairs, strengths = self.get_or_create(compute_interaction_strengths, outputs)
        names = np.array([column.name for column in self.ensemble.encoder.columns], object)
        first, second = names[column_pairs.T]
        return pd.DataFrame({"first": first, "second": second, "strength": strengths}, copy=True)

    def compute_contributions(
        self, table: Any, parsed_rows: np.ndarray, outputs: OutputSelection, tolerance: float
    ) -> Contributions:
        """Return the Shapley values of some rows, as the estimators' `explain`.

        Args:
            table: The rows, as a frame or an array.
            parsed_rows: The same rows, as `Encoder.parse_table` returns them.
            outputs: The targets or classes to explain. With one, the result has no output axis.
            tolerance: The relative standard error at which sampling stops.

        Raises:
            MemoryError: If the values would not fit in memory.
        """
        from vacua.explain.shapley import ShapleyExplainer

        require_memory(
            _BYTES_PER_SHAPLEY_VALUE * parsed_rows.size * len(outputs.indices),
            f"Explaining {len(parsed_rows):,} rows",
            "Pass fewer rows, or name a target.",
        )
        explainer = self.get_or_create(ShapleyExplainer, outputs)
        values = explainer.compute_values(parsed_rows, tolerance)
        base_values = np.tile(explainer.background.base_values, (len(parsed_rows), 1))
        if len(outputs.indices) == 1:
            values = values[:, :, 0]
            base_values = base_values[:, 0]
        encoder = self.ensemble.encoder
        return Contributions(
            values=values,
            base_values=base_values,
            data=cells.decode_table(encoder, parsed_rows, table),
            feature_names=[column.name for column in encoder.columns],
            output_names=outputs.names,
        )
