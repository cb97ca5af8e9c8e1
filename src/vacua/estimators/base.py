"""The base class of the estimators: their options, fitting, updating and fitted attributes."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, replace
from importlib import import_module
from numbers import Integral, Real
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Self

import numpy as np
import pandas as pd
from sklearn.base import BaseEstimator, TransformerMixin
from sklearn.exceptions import NotFittedError

from vacua import backends
from vacua.distributed.partitions import is_partitioned
from vacua.distributed.prediction import support_partitions
from vacua.distributed.row_errors import remap_row_errors
from vacua.distributed.row_stream import RowStreamFactory
from vacua.distributed.streaming import load_training_rows
from vacua.ensemble.dataset import Dataset
from vacua.ensemble.ensemble import Ensemble, Prediction
from vacua.ensemble.new_categories import add_new_categories, encode_new_groups
from vacua.ensemble.outliers import warn_of_outliers
from vacua.ensemble.preparation import InputRows, require_fit_memory
from vacua.ensemble.random_intercepts import encode_groups
from vacua.ensemble.relearning import FittedTargets, join_rows, should_relearn
from vacua.ensemble.updating import update_ensemble
from vacua.estimators import validation
from vacua.estimators.losses import MeasurementOptions
from vacua.estimators.monotonicity import resolve_directions
from vacua.estimators.parallelism import apply_n_jobs, limit_jobs
from vacua.estimators.validation import LabeledTable
from vacua.explain import Explanation, Part
from vacua.explain.context import ExplainerContext
from vacua.explain.contributions import Contributions
from vacua.explain.explainer import ModelExplainer, OutputSelection
from vacua.io.strings import find_column_indices, format_list, quote_text
from vacua.kernels import Profile
from vacua.learning.budget import Budget, ProgressCallback
from vacua.learning.config import GIVEN_KERNEL_FEATURES, TrainingConfig
from vacua.learning.families import build_families, uses_default_families
from vacua.learning.sample import KernelFamily
from vacua.likelihoods import Likelihood
from vacua.preprocessing.encoder import Encoder
from vacua.preprocessing.schema import Schema, convert_to_table
from vacua.problem.validation import check_lam, check_weights, resolve_seed
from vacua.solvers.choice import check_solver_name

if TYPE_CHECKING:
    from vacua.ensemble.fitting import EnsembleFitter

# The plots are in a higher layer, and Matplotlib is slow to import.
_PLOT_MODULE = "vacua.report.effect_plots"
_NOTES_OF_TRAINING_ROWS = ("digest", "test")  # written by `vacua fit`, and outdated by an update


@dataclass(frozen=True)
class RowDescription:
    """All that a model predicts for some rows. A field that does not apply to the task is None.

    Attributes:
        prediction: As from `predict`.
        interval: As from a regressor's `predict_interval`.
        probabilities: As from a classifier's `predict_proba`.
        far: As from `is_far`.
    """

    prediction: np.ndarray
    interval: np.ndarray | None
    probabilities: np.ndarray | None
    far: np.ndarray


class EncodedTargets(NamedTuple):
    """The targets as floats, the fitted attributes that describe them, and an encoder of more."""

    values: np.ndarray
    attributes: dict[str, Any]
    encode_targets: Callable[[np.ndarray], np.ndarray]


class KernelLearningEstimator(TransformerMixin, BaseEstimator, ABC):
    """Learns kernels from the rows, solves kernel ridge regression with each, and averages."""

    training_config = TrainingConfig()
    _allows_approximate_updates: ClassVar[bool] = True
    device = "cpu"  # for a subclass that has no such option
    monotonic_cst: Any = None  # likewise

    ensemble_: Ensemble
    target_names_: list[str] | None
    notes_: dict[str, Any]
    compression_loss_: float

    def __init__(
        self,
        kernel: Profile | list[Profile] | None = None,
        metric: Any = "auto",
        criterion: str = "auto",
        lam: float | None = None,
        solver: str = "auto",
        time_budget: float | None = None,
        random_state: Any = 0,
        device: str = "auto",
        n_jobs: int | None = None,
    ) -> None:
        self.kernel = kernel
        self.metric = metric
        self.criterion = criterion
        self.lam = lam
        self.solver = solver
        self.time_budget = time_budget
        self.random_state = random_state
        self.device = device
        self.n_jobs = n_jobs

    def fit(
        self,
        X: Any,
        y: Any,
        sample_weight: Any = None,
        groups: Any = None,
        progress: ProgressCallback | None = None,
    ) -> Self:
        """Fit the model and return it. A fit that fails changes nothing.

        Args:
            X: A frame or array of shape (rows, columns). It may also be a Dask frame or array, a
                memory map or a Parquet path.
            y: Targets of shape (rows,) or, for a regressor, (rows, targets). With a Dask frame or
                Parquet, it may name columns of `X`, and so may `sample_weight`.
            sample_weight: Nonnegative weights of shape (rows,), which act as counts.
            groups: A label for each row. Rows with one label never validate each other, and
                share a random intercept.
            progress: Called as `progress(stage, fraction)` while the fit runs.
        """
        return self._fit_rows(X, y, sample_weight, groups, progress, MeasurementOptions())

    def update(self, X: Any, y: Any, sample_weight: Any = None, groups: Any = None) -> Self:
        """Add rows and return the model. An update that fails changes nothing.

        It solves again with the same kernels and calibration. If the new rows contradict its
        intervals or probabilities, it learns again from all rows, which takes as long as a fit.

        `X`, `y`, `sample_weight` and `groups` are as in `fit`, but must be in memory. They may have
        new categories and groups.
        """
        return self._add_rows(X, y, sample_weight, groups, MeasurementOptions())

    @apply_n_jobs
    def compress(self, n_centers: int | None = None) -> Self:
        """Return a new, small model that holds no training row, and is calibrated as itself.

        Its `compression_loss_` is its held-out error over this model's.

        Args:
            n_centers: The number of learned centers, up to 2,048. By default it is the fewest that
                lose under 1%, up to 1,024 and half the rows, with a warning if none do.
        """
        from vacua.estimators.compression import compress_estimator  # `predict` does not need it

        self._require_training_rows("compress")
        notes = getattr(self, "notes_", {})
        kept_notes = {author: _drop_outdated_entries(note) for author, note in notes.items()}
        return compress_estimator(self, n_centers, kept_notes)

    def _fit_rows(
        self,
        X: Any,
        y: Any,
        sample_weight: Any,
        groups: Any,
        progress: ProgressCallback | None,
        options: MeasurementOptions,
    ) -> Self:
        budget = Budget(progress, validation.check_time_budget(self.time_budget))
        check_solver_name(self.solver)
        if y is None:
            name = type(self).__name__
            raise ValueError(f"{name} requires y to be passed, but the target y is None.")
        seed = resolve_seed(self.random_state)
        needs_all_labels = self._likelihood.predicts_probabilities
        with limit_jobs(self.n_jobs):
            with backends.use_device(self.device):  # Dask's workers take the current device
                X, y, sample_weight, remaining = load_training_rows(
                    X, y, sample_weight, self.solver, groups is not None, needs_all_labels, seed
                )
            if remaining and options.given_names:
                raise ValueError(
                    f"A fit on a sample of partitions takes no {options.given_names[0]}. Divide y "
                    "by the exposure, and pass the exposure or 1 / noise_std² as sample_weight."
                )
            sampled_indices = remaining.sampled_indices if remaining else None
            with remap_row_errors(sampled_indices), backends.limit_blas_threads():
                labeled = validation.check_labeled_table(X, y)
                rows, targets = self._parse_training_rows(labeled, sample_weight, groups)
                rows = options.apply_to_rows(rows)
            directions = resolve_directions(self.monotonic_cst, rows)
            stream = RowStreamFactory(remaining, targets.encode_targets) if remaining else None
            ensemble = self._create_fitter(stream).fit(rows, budget, np.random.default_rng(seed))
            ensemble = self._apply_constraints(ensemble, rows, directions)
            attributes = targets.attributes | self._describe_fit(ensemble)
        attributes |= self._record_rows(rows, options)
        budget.allocate(0, 1, "solving").report_progress(1)
        warn_of_outliers(ensemble.output_adjustment.outlier_rows)
        for name in [name for name in vars(self) if name.endswith("_")]:
            delattr(self, name)
        self._set_fit(ensemble, attributes | {"target_names_": labeled.target_names})
        return self

    def _add_rows(
        self, X: Any, y: Any, sample_weight: Any, groups: Any, options: MeasurementOptions
    ) -> Self:
        self._require_training_rows("update")
        labeled = validation.check_labeled_table(X, y)
        ensemble, config = self._ensemble, self._resolve_config()
        if ensemble.dataset.streamed_weight:
            raise ValueError(
                "The model was fitted on partitions, and holds only a sample of them. Fit it again."
            )
        weights = check_weights(sample_weight, len(labeled.table), "sample_weight")
        targets = self._encode_new_targets(labeled, weights > 0)
        weighted_table = labeled.table.take(np.flatnonzero(weights), axis=0)
        encoder = add_new_categories(ensemble.encoder, weighted_table)
        row_count = len(ensemble.dataset.X) + len(weighted_table)
        require_fit_memory(encoder.schema, row_count, targets.values.shape[1], config)
        raw = encoder.parse_table(labeled.table, type(self).__name__)
        labels, group_indices = encode_new_groups(ensemble, groups, weights > 0)
        rows = InputRows(encoder.schema, raw, targets.values, weights, group_indices, labels)
        rows = options.apply_to_rows(rows)
        all_rows = join_rows(ensemble, self._recall_targets(), rows)
        attributes = self._record_rows(all_rows, options)

        unseen_raw = self._parse_rows(labeled.table)
        old_outliers = ensemble.output_adjustment.outlier_rows
        with limit_jobs(self.n_jobs), backends.use_device(self.device):
            if should_relearn(ensemble, unseen_raw, rows, groups):
                rng = np.random.default_rng(resolve_seed(self.random_state))
                budget = Budget(None, validation.check_time_budget(self.time_budget))
                updated = self._create_fitter().fit(all_rows, budget, rng, old_outliers)
                attributes |= self._describe_fit(updated)
            else:
                seeks_outliers = config.adjusts_targets and not ensemble.probability_calibrator
                compared_rows = all_rows if seeks_outliers else None
                may_approximate = self.solver == "auto" and self._allows_approximate_updates
                updated = update_ensemble(
                    ensemble.drop_constraints(),
                    encoder,
                    rows,
                    may_approximate,
                    compared_rows,
                    unseen_raw,
                )
            if ensemble.monotonicity:
                updated = self._apply_constraints(
                    updated, all_rows, ensemble.monotonicity.directions
                )
        warn_of_outliers(np.setdiff1d(updated.output_adjustment.outlier_rows, old_outliers))
        self._set_fit(updated, attributes)
        if notes := getattr(self, "notes_", None):
            self.notes_ = {author: _drop_outdated_entries(note) for author, note in notes.items()}
        return self

    @apply_n_jobs
    @support_partitions
    def transform(self, X: Any) -> np.ndarray:
        """Return the centered rows of `X` along `components_`, of shape (rows, `rank_`).

        At rank 0 it is one column of zeros.
        """
        inputs = self._ensemble.compute_inputs(self._parse_rows(X))
        if not self.rank_:
            return np.zeros((len(inputs), 1))
        scaler = self.dataset_.feature_scaler
        return inputs @ (self.components_[:, scaler.active_columns] * scaler.scale).T

    @apply_n_jobs
    @support_partitions
    def is_far(self, X: Any) -> np.ndarray:
        """Return a mask of shape (rows,) of the out-of-distribution rows of `X`.

        Those lie far from the training rows. Or, in a selected column, they have a value beyond
        its training range, or a missing value or an unseen category that calibration has not met.
        """
        return self._find_far_rows(self._parse_rows(X))

    @apply_n_jobs
    def effect(
        self, column: Any, by: Any = None, *, target: Any = None, level: float = 0.9
    ) -> pd.DataFrame:
        """Return a column's feature effect: its accumulated local effect (ALE), with mean 0.

        Args:
            column: The name or position of an input column.
            by: Another column. Each group of its values then has a separate curve.
            target: The target or class to explain, or None for all (of two classes, the positive).
            level: The confidence level of the band, between 0 and 1.

        Returns:
            A frame with the columns `value`, `effect`, and the confidence band from `lower` to
            `upper`. With `by`, the column `by` names each row's group. With several targets or
            classes, the column `target` names each row's.

        Raises:
            ValueError: If an argument is invalid, or no training row has a value in the columns.
        """
        if not 0 < level < 1:
            raise ValueError(f"level must lie between 0 and 1, such as 0.9, not {level}.")
        column_index = self._resolve_column(column)
        by_index = None if by is None else self._resolve_column(by)
        outputs = self._select_outputs(self._resolve_outputs(target))
        if column_index == by_index:
            name = quote_text(self.encoder_.columns[column_index].name)
            raise ValueError(f"by must be another column than {name}.")
        return self._model_explainer.compute_effects(column_index, by_index, outputs, level)

    @apply_n_jobs
    def interactions(self, *, target: Any = None) -> pd.DataFrame:
        """Return the interaction strength of each pair of selected columns, strongest first.

        Args:
            target: The target or class to explain, or None for all (of two classes, the positive).

        Returns:
            A frame with the column names `first` and `second`, and `strength`: the size of the
            non-additive part of their joint effect, in standard deviations of the prediction.
        """
        outputs = self._select_outputs(self._resolve_outputs(target))
        return self._model_explainer.compute_interactions(outputs)

    @apply_n_jobs
    def explain(self, X: Any, *, target: Any = None, tolerance: float = 0.025) -> Contributions:
        """Return each column's Shapley (SHAP) value for each row, against the training rows.

        Args:
            X: The rows to explain, in memory.
            target: The target or class to explain, or None for all (of two classes, the positive).
            tolerance: Sampling continues until a row's estimated error is below this fraction of
                the size of its values.

        Returns:
            `values` of shape (rows, input columns), with a last axis for several outputs. With
            `base_values` they sum to the prediction, or to the probability.

        Raises:
            ValueError: If `tolerance` is negative, or `X` is partitioned.
        """
        if not (isinstance(tolerance, Real) and tolerance >= 0):
            raise ValueError(f"tolerance must be a fraction such as 0.02, not {tolerance!r}.")
        if is_partitioned(X):
            raise ValueError("explain needs X in memory. Pass one partition at a time.")
        outputs = self._select_outputs(self._resolve_outputs(target))
        table = convert_to_table(X)
        parsed_rows = self._parse_rows(table)
        return self._model_explainer.compute_contributions(table, parsed_rows, outputs, tolerance)

    def plot_effect(
        self, column: Any, by: Any = None, *, target: Any = None, ax: Any = None
    ) -> Any:
        """Plot the result of `effect`.

        Args:
            column: The name or position of an input column.
            by: Another column. Each group of its values then has a separate curve.
            target: The target or class to explain, or None for all (of two classes, the positive).
            ax: The Matplotlib axes to draw on, or None for new ones.

        Returns:
            The axes.

        Raises:
            ValueError: If `by` is given, and `target` does not select a single output.
        """
        frame = self.effect(column, by, target=target)
        output_names = self._select_outputs(self._resolve_outputs(target)).names
        if by is not None and len(output_names) > 1:
            raise ValueError(
                f"With by, a plot shows one target. Pass one of {format_list(output_names)}."
            )
        columns = self.encoder_.columns
        column_name = columns[self._resolve_column(column)].name
        by_name = None if by is None else columns[self._resolve_column(by)].name
        output_name = output_names[0] if len(output_names) == 1 else None
        is_probability = self._likelihood.predicts_probabilities
        plots = import_module(_PLOT_MODULE)
        return plots.plot_effect(frame, column_name, by_name, output_name, is_probability, ax)

    def plot_interactions(self, most: int = 10, *, target: Any = None, ax: Any = None) -> Any:
        """Plot the strongest pairs from `interactions`.

        Args:
            most: The maximum number of pairs to show.
            target: The target or class to explain, or None for all (of two classes, the positive).
            ax: The Matplotlib axes to draw on, or None for new ones.

        Returns:
            The axes.
        """
        frame = self.interactions(target=target)[:most]
        return import_module(_PLOT_MODULE).plot_interactions(frame, ax)

    def get_support(self, indices: bool = False) -> np.ndarray:
        """Return the selected input columns, as a mask or, with `indices`, as their indices."""
        support = self.feature_importances_ > 0
        return np.flatnonzero(support) if indices else support

    def get_feature_names_out(self, input_features: Any = None) -> np.ndarray:
        """Return the names of the columns of `transform`. `input_features` is only checked."""
        rank = self.rank_
        if input_features is not None:
            count = self.n_features_in_
            if len(input_features) != count:
                raise ValueError(f"input_features should have length equal to {count}.")
            has_names = self.encoder_.has_column_names
            if has_names and list(input_features) != list(self.feature_names_in_):
                raise ValueError("input_features is not equal to feature_names_in_.")
        return np.array([f"direction{k}" for k in range(max(rank, 1))], object)

    @property
    def encoder_(self) -> Encoder:
        """The map from a table to features. `encoder_.names` lists the encoded columns."""
        return self._ensemble.encoder

    @property
    def dataset_(self) -> Dataset:
        return self._ensemble.dataset

    @property
    def solver_(self) -> str:
        """The name of the solver that the heaviest member used."""
        return max(self._ensemble.members, key=lambda member: member.weight).solver

    @property
    def lam_(self) -> float:
        """The paper's λ, for a kernel scaled to k(x, x) = 1: the members' geometric mean."""
        ensemble = self._ensemble
        ratios = [m.relative_noise_variance for m in ensemble.members]
        mean_ratio = np.exp(np.average(np.log(ratios), weights=ensemble.member_weights))
        return float(mean_ratio / ensemble.dataset.relative_total_weight)

    @property
    def n_features_in_(self) -> int:
        """The number of input columns."""
        return len(self.encoder_.columns)

    @property
    def feature_names_in_(self) -> np.ndarray:
        """The input columns' names, if they have any. Set it to None to match by position."""
        if not self.encoder_.has_column_names:
            raise AttributeError("The model was fitted on columns without names.")
        return np.array([column.name for column in self.encoder_.columns], object)

    @feature_names_in_.setter
    def feature_names_in_(self, names: Any) -> None:
        columns = self.encoder_.columns
        if names is not None:
            if len(names) != len(columns):
                raise ValueError(f"The model has {len(columns)} columns, not {len(names)}.")
            columns = [replace(c, name=str(name)) for c, name in zip(columns, names, strict=True)]
        self._replace_encoder(columns=columns, has_column_names=names is not None)

    def _replace_encoder(self, **changes: Any) -> None:
        """Change how tables are parsed, in a way that leaves the training rows as they are."""
        encoder = replace(self.encoder_, **changes)
        explanation = self._model_explainer.cached_explanation
        self._set_fit(replace(self.ensemble_, encoder=encoder), {}, explanation)

    @property
    def metric_(self) -> np.ndarray:
        """Σ of the main component, over the encoded columns in their own or their warped units."""
        scaler = self.dataset_.feature_scaler
        d = self.dataset_.X.shape[1]
        backends.require_memory(
            24 * d * d, f"A metric on {d:,} columns", "Use components_ instead."
        )
        member_index, component_index = self.parts_[0].source
        component = self._ensemble.members[member_index].kernel.components[component_index]
        metric = np.zeros((d, d))
        active = np.ix_(scaler.active_columns, scaler.active_columns)
        metric[active] = component.metric / scaler.scale / scaler.scale[:, None]
        return metric

    @property
    def components_(self) -> np.ndarray:
        """The important directions, strongest first: unit rows over the encoded columns."""
        return self._explanation.directions

    @property
    def rank_(self) -> int:
        """The number of rows of `components_`."""
        return len(self.components_)

    @property
    def feature_importances_(self) -> np.ndarray:
        """Each input column's fraction of the change in the prediction when it is resampled."""
        return self._explanation.importances

    @property
    def parts_(self) -> list[Part]:
        """The kernels' components, by their fraction of the prediction, largest first."""
        return self._explanation.parts

    def __sklearn_is_fitted__(self) -> bool:
        return "ensemble_" in vars(self)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.input_tags.string = tags.input_tags.sparse = True
        return tags

    def _repr_mimebundle_(self, **kwargs: Any) -> dict[str, str]:
        bundle = super()._repr_mimebundle_(**kwargs)
        return bundle | ({"text/html": self._repr_html_()} if "text/html" in bundle else {})

    def _repr_html_inner(self) -> str:
        if not self.__sklearn_is_fitted__():
            return super()._repr_html_inner()
        return import_module("vacua.report.notebook").render_summary_html(self)

    @property
    @abstractmethod
    def _likelihood(self) -> Likelihood:
        """The likelihood that the options name."""

    @abstractmethod
    def _encode_targets(self, labeled: LabeledTable, is_weighted: np.ndarray) -> EncodedTargets:
        """Encode the targets of a fit. Rows where not `is_weighted` are not checked."""

    @abstractmethod
    def _encode_new_targets(self, labeled: LabeledTable, is_weighted: np.ndarray) -> EncodedTargets:
        """Encode the targets of an update as those of the fit were."""

    @property
    @abstractmethod
    def _output_names(self) -> list[Any]:
        """The names of all targets, or the labels of all classes."""

    @abstractmethod
    def _resolve_outputs(self, target: Any) -> tuple[int, ...]:
        """Return the indices of the outputs that the `target` of an explanation selects."""

    @abstractmethod
    def _recall_targets(self) -> FittedTargets:
        """Return the targets and the weights of the rows that the model was fitted on."""

    def _record_rows(self, rows: InputRows, options: MeasurementOptions) -> dict[str, Any]:
        """Return the fitted attributes from which `_recall_targets` restores these input `rows`."""
        return {}

    def _tries_link(self) -> bool:
        """Return whether a likelihood with a link may join least squares."""
        return self._uses_default_families() and self.training_config.tries_link

    def _apply_constraints(
        self, ensemble: Ensemble, rows: InputRows, directions: np.ndarray | None
    ) -> Ensemble:
        """Return the `ensemble` of these input `rows`, made monotonic in any `directions`."""
        if directions is None:
            return ensemble
        from vacua.export.monotonicity import constrain_ensemble  # `vacua predict` does not need it

        if ensemble.probability_calibrator:
            targets = FittedTargets.from_class_frequencies(ensemble)
        else:
            targets = FittedTargets(
                ensemble.dataset.row_indices, rows.y, rows.weights, rows.precisions, rows.exposures
            )
        rng = np.random.default_rng(resolve_seed(self.random_state))
        with backends.use_device(self.device):
            return constrain_ensemble(ensemble, targets, directions, rng)

    def _create_fitter(self, stream: RowStreamFactory | None = None) -> EnsembleFitter:
        from vacua.ensemble.fitting import EnsembleFitter  # `vacua predict` does not need it

        return EnsembleFitter(
            config=self._resolve_config(),
            build_families=self._build_families,
            likelihood=self._likelihood,
            tries_link=self._tries_link(),
            solver=self.solver,
            device=self.device,
            out_of_core_rows=stream,
        )

    def _describe_fit(self, ensemble: Ensemble) -> dict[str, Any]:
        """Return further fitted attributes, which a subclass reads from the `ensemble`."""
        return {}

    def _uses_default_families(self) -> bool:
        return uses_default_families(self.metric, self.kernel, self.criterion)

    def _resolve_config(self) -> TrainingConfig:
        if self._uses_default_families():
            return self.training_config
        return replace(
            self.training_config,
            features=GIVEN_KERNEL_FEATURES,
            adjusts_targets=False,
            extrapolates=False,
        )

    def _check_lam(self) -> float | None:
        return None if self.lam is None else check_lam(self.lam)

    def _build_families(self, dataset: Dataset, encoder: Encoder) -> dict[str, KernelFamily]:
        validation.check_criterion(self.criterion)
        metric = validation.check_metric(self.metric, dataset)
        kernel = self.kernel
        if kernel is None:
            kernel = self.metric.problem.kernel if hasattr(self.metric, "problem") else []
        profiles = validation.check_profiles(kernel)
        lam = self._check_lam()
        return build_families(metric, profiles, self.criterion, lam, self.training_config)

    def _parse_training_rows(
        self, labeled: LabeledTable, sample_weight: Any, groups: Any
    ) -> tuple[InputRows, EncodedTargets]:
        table = labeled.table
        weights = check_weights(sample_weight, len(table), "sample_weight")
        is_weighted = weights > 0
        targets = self._encode_targets(labeled, is_weighted)
        weighted_table = table if is_weighted.all() else table.take(np.flatnonzero(weights), axis=0)
        schema = Schema.from_table(weighted_table, targets.values)
        labels, group_indices = encode_groups(groups, is_weighted)
        require_fit_memory(schema, len(table), targets.values.shape[1], self._resolve_config())
        raw = schema.parse_table(table)
        return InputRows(schema, raw, targets.values, weights, group_indices, labels), targets

    def _set_fit(
        self, ensemble: Ensemble, attributes: dict[str, Any], explanation: Explanation | None = None
    ) -> None:
        """Store a fit, and discard all that was derived from an earlier one."""
        for name, value in attributes.items():
            setattr(self, name, value)
        self.ensemble_ = ensemble
        # It fills its own caches, so that the estimator's attributes stay fixed after a fit.
        self._model_explainer_ = ModelExplainer(ensemble, explanation)

    def _require_fitted(self) -> None:
        if not self.__sklearn_is_fitted__():
            raise NotFittedError(f"This {type(self).__name__} is not fitted yet. Call fit first.")

    def _require_training_rows(self, method_name: str) -> None:
        if self._ensemble.is_compressed:
            raise ValueError(
                f"{method_name} needs the training rows, and a compressed model has none. Call it "
                "on the full model."
            )

    @property
    def _ensemble(self) -> Ensemble:
        self._require_fitted()
        return self.ensemble_

    @property
    def _model_explainer(self) -> ModelExplainer:
        self._require_fitted()
        return self._model_explainer_

    @property
    @apply_n_jobs
    def _explanation(self) -> Explanation:
        return self._model_explainer.explanation

    def _get_explainer[Explainer](
        self, factory: Callable[[ExplainerContext], Explainer], outputs: tuple[int, ...]
    ) -> Explainer:
        """Return the cached explainer that `factory` builds for these output indices."""
        return self._model_explainer.get_or_create(factory, self._select_outputs(outputs))

    def _select_outputs(self, indices: tuple[int, ...]) -> OutputSelection:
        """Return these output indices with their names and the current class weights."""
        all_names = self._output_names
        names = [all_names[index] for index in indices]
        return OutputSelection(indices, names, self._compute_output_weights())

    def _resolve_column(self, column: Any) -> int:
        """Return the index of the input column with this name or position."""
        names = [input_column.name for input_column in self.encoder_.columns]
        if str(column) in names:
            return names.index(str(column))
        if not isinstance(column, Integral):
            return find_column_indices([str(column)], names, "The model")[0]
        if not -len(names) <= int(column) < len(names):
            raise ValueError(f"The model has {len(names)} columns, and none at position {column}.")
        return int(column) % len(names)

    def _compute_output_weights(self) -> np.ndarray | None:
        """Return the factors on a classifier's probabilities, or None if there are none."""
        return None

    def _parse_rows(self, X: Any) -> np.ndarray:
        return self.encoder_.parse_table(X, type(self).__name__)

    def _predict_parsed(self, raw: np.ndarray, groups: Any) -> Prediction:
        with backends.use_device(self.device):
            return self._ensemble.predict(raw, groups)

    def _find_far_rows(self, raw: np.ndarray) -> np.ndarray:
        inputs = self._ensemble.compute_inputs(raw)
        return self._ensemble.is_far(inputs) | self._has_novel_selected_cell(raw)

    def _has_novel_selected_cell(self, raw: np.ndarray) -> np.ndarray:
        """Return which rows have a selected column out of range, or missing or unseen anew."""
        is_novel = self._ensemble.marginalizer.compute_novelty(raw) > 0.5
        is_novel |= self._ensemble.find_out_of_range_cells(raw)
        if not is_novel.any():  # the selection is costly to compute
            return np.zeros(len(raw), bool)
        return is_novel @ self.get_support()


def _drop_outdated_entries(note: Any) -> Any:
    if not isinstance(note, dict):
        return note
    return {key: value for key, value in note.items() if key not in _NOTES_OF_TRAINING_ROWS}
