"""A whole fit, from parsed rows to an ensemble."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import partial
from typing import Protocol

import numpy as np

from vacua import backends
from vacua.ensemble.assembly import join_target_groups, stack_and_calibrate
from vacua.ensemble.boundaries import create_extrapolator
from vacua.ensemble.candidates import CandidateTrainer
from vacua.ensemble.class_sampling import divide_weights, find_class_factors
from vacua.ensemble.dataset import Dataset
from vacua.ensemble.ensemble import Ensemble
from vacua.ensemble.outliers import find_outliers, infer_output_adjustment, is_refit_better
from vacua.ensemble.preparation import InputRows, PreparedData, prepare_dataset
from vacua.ensemble.trainer import EnsembleTrainer
from vacua.learning.budget import Budget
from vacua.learning.config import TrainingConfig
from vacua.learning.sample import KernelFamily
from vacua.likelihoods import Likelihood
from vacua.preprocessing.encoder import Encoder
from vacua.solvers import ExactSolver, Hyperparameters, Posterior, Solver
from vacua.solvers.base import StreamedRows
from vacua.solvers.choice import choose_for_fit

_MAX_OUTLIER_ROUNDS = 2


class OutOfCoreRows(Protocol):
    """Further rows that are not in memory. The input rows are a sample of the same table."""

    @property
    def weight(self) -> float:
        """The total weight of the further rows."""

    @property
    def sampled_indices(self) -> np.ndarray:
        """The indices of the input rows in the whole table."""

    def __call__(
        self,
        encoder: Encoder,
        dataset: Dataset,
        hyperparameters: Hyperparameters,
        pilot: Posterior | None,
        /,
    ) -> StreamedRows:
        """Return the further rows as a solver takes them."""


@dataclass(frozen=True)
class EnsembleFitter:
    """Fits an ensemble with fixed options.

    Attributes:
        config: The training configuration.
        build_families: Returns the kernel families to learn for a dataset, by name.
        likelihood: The likelihood of the targets.
        tries_link: Whether a likelihood with a link may join a quadratic one.
        solver: "auto" or the name of a solver.
        device: "auto", "cpu" or the name of a PyTorch device.
        out_of_core_rows: The rest of the table, if the input rows are a sample.
    """

    config: TrainingConfig
    build_families: Callable[[Dataset, Encoder], dict[str, KernelFamily]]
    likelihood: Likelihood
    tries_link: bool
    solver: str
    device: str
    out_of_core_rows: OutOfCoreRows | None = None

    def fit(
        self,
        rows: InputRows,
        budget: Budget,
        rng: np.random.Generator,
        known_outliers: Iterable[int] = (),
    ) -> Ensemble:
        """Return the ensemble for `rows`, refitted without outliers if held-out rows favor that.

        `known_outliers` has the indices of rows that an earlier fit found to be gross errors.
        """
        if self.likelihood.predicts_probabilities:
            ensemble = self._fit_classes(rows, budget, rng)
        else:
            ensemble = self._fit_regression(rows, budget, rng, known_outliers)
        if not self.config.extrapolates:
            return ensemble
        extrapolator = create_extrapolator(ensemble.encoder, ensemble.dataset, ensemble.members)
        return replace(ensemble, extrapolator=extrapolator)

    def _fit_regression(
        self,
        rows: InputRows,
        budget: Budget,
        rng: np.random.Generator,
        known_outliers: Iterable[int],
    ) -> Ensemble:
        ensemble = self._fit_once(rows, budget, rng)
        adjustment = ensemble.output_adjustment
        if self.config.adjusts_targets:
            is_outlier = np.zeros(len(rows.y), bool)
            is_outlier[list(known_outliers)] = True
            ensemble, is_outlier = self._exclude_outliers(ensemble, rows, is_outlier, budget, rng)
            adjustment = infer_output_adjustment(rows, is_outlier)
        if self.likelihood.has_log_link:
            adjustment = replace(adjustment, lower_bound=adjustment.lower_bound.clip(0))
        if self.out_of_core_rows:
            table_rows = self.out_of_core_rows.sampled_indices[adjustment.outlier_rows]
            adjustment = replace(adjustment, outlier_rows=table_rows)
        return replace(ensemble, output_adjustment=adjustment)

    def _exclude_outliers(
        self,
        ensemble: Ensemble,
        rows: InputRows,
        is_outlier: np.ndarray,
        budget: Budget,
        rng: np.random.Generator,
    ) -> tuple[Ensemble, np.ndarray]:
        """Return the fit without gross errors, as far as held-out rows favor it, and their mask."""
        for _ in range(_MAX_OUTLIER_ROUNDS):
            is_new_suspect = find_outliers(ensemble, rows)
            if not is_new_suspect.any():
                break
            is_suspect = is_outlier | is_new_suspect
            refit = self._fit_once(rows.exclude_rows(is_suspect), budget.restart(), rng)
            if not is_refit_better(ensemble, refit, rows, is_outlier, is_suspect):
                break
            ensemble = refit
            is_outlier = is_suspect
        return ensemble, is_outlier

    def _fit_classes(self, rows: InputRows, budget: Budget, rng: np.random.Generator) -> Ensemble:
        if self.out_of_core_rows:  # whose weights are read where they are stored
            return self._fit_once(rows, budget, rng)
        factors = find_class_factors(rows)
        ensemble = self._fit_once(divide_weights(rows, factors), budget, rng)
        assert ensemble.probability_calibrator
        calibrator = replace(ensemble.probability_calibrator, class_factors=factors)
        return replace(ensemble, probability_calibrator=calibrator)

    def _fit_once(self, rows: InputRows, budget: Budget, rng: np.random.Generator) -> Ensemble:
        data = self._prepare_data(rows, rng)
        target_groups = data.dataset.find_target_groups()
        ensembles = []
        for index, targets in enumerate(target_groups):
            dataset = data.dataset.select_targets(targets)
            measurements = data.measurements.select_targets(data.dataset, targets)
            solver = self._create_solver(dataset, data.encoder)
            trainer = EnsembleTrainer(
                dataset=dataset,
                likelihood=self.likelihood,
                solver=solver,
                families=self.build_families(dataset, data.encoder),
                config=self.config,
                seed=int(rng.integers(2**31)),
            )
            group_count = len(target_groups)
            group_budget = budget.allocate(index / group_count, (index + 1) / group_count)
            with backends.use_device(self.device):
                trained = CandidateTrainer(trainer, measurements, self.tries_link).train_members(
                    group_budget
                )
                ensemble = stack_and_calibrate(
                    encoder=data.encoder,
                    marginalizer=data.marginalizer,
                    fold_results=trained.fold_results,
                    measurements=measurements,
                    single_member=trained.single_member,
                    group_labels=rows.labels,
                )
            ensembles.append(ensemble)
        return join_target_groups(ensembles, data.dataset)

    def _prepare_data(self, rows: InputRows, rng: np.random.Generator) -> PreparedData:
        config = self.config
        method = choose_for_fit(self.solver, int(np.count_nonzero(rows.weights)))
        if self.out_of_core_rows or not issubclass(method, ExactSolver):
            # An approximate solver has too few centers to fit an effect for each rare category.
            config = replace(config, features=(*config.features, "rare means"))
        with backends.use_device(self.device), backends.limit_blas_threads():
            data = prepare_dataset(rows, self.likelihood, config, rng)
        if not self.out_of_core_rows:
            return data
        dataset = replace(data.dataset, streamed_weight=self.out_of_core_rows.weight)
        return data._replace(dataset=dataset)

    def _create_solver(self, dataset: Dataset, encoder: Encoder) -> Solver:
        if not self.out_of_core_rows:
            method = choose_for_fit(self.solver, len(dataset.X))
            return Solver(method, is_automatic=self.solver == "auto")
        method = choose_for_fit(self.solver, len(dataset.X), is_streamed=True)
        return Solver(method, stream_rows=partial(self.out_of_core_rows, encoder, dataset))
