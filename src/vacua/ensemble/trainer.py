"""Learning the members: each worthwhile kernel family, once for each held-out fold."""

import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import batched, chain, pairwise
from typing import NamedTuple

import numpy as np

from vacua import backends
from vacua.ensemble.dataset import Dataset
from vacua.ensemble.mean_calibration import calibrate_means
from vacua.ensemble.member import ADDITIVE_FAMILY, FoldResult, Member, condition_member
from vacua.ensemble.out_of_fold import predict_out_of_fold
from vacua.ensemble.pilot import Pilot
from vacua.ensemble.stacking import compute_stacking_weights
from vacua.landscape.variogram import detect_fine_scales
from vacua.learning.budget import Budget
from vacua.learning.config import TrainingConfig, should_try_single_metric
from vacua.learning.families import run_family
from vacua.learning.sample import KernelFamily, TrainingContext
from vacua.likelihoods import Likelihood
from vacua.solvers import Hyperparameters, Solver

# The names of families seed their random generators.
GIVEN_FAMILY = "given"
MULTI_COMPONENT_FAMILY = "flexible"

_LEARNING_FRACTION = 0.8  # of the progress and of the time budget, before a long solve
_MAX_SELECTION_TRAINING_ROWS = 2000
_MAX_SELECTION_HELD_OUT_ROWS = 1000
_MIN_PARALLEL_ROWS = 120  # with fewer, members on several threads only contend for the GIL
_MIN_VALIDATION_ROWS = 200  # where the model is a single kernel
_MAX_REFIT_ROWS = 8000  # with more, that kernel is not learned again on all rows


class TrainedMembers(NamedTuple):
    """The members with their held-out predictions, and the one to use if they are not stacked."""

    fold_results: list[FoldResult]
    single_member: Member | None


@dataclass(frozen=True)
class EnsembleTrainer:
    """Learns and conditions the members for one group of targets.

    A likelihood that is not quadratic needs `pilots`, one for each held-out fold.

    Each member has its own generator from `seed`, so the result does not depend on the threads.
    """

    dataset: Dataset
    likelihood: Likelihood
    solver: Solver
    families: dict[str, KernelFamily]
    config: TrainingConfig
    seed: int
    pilots: dict[int, Pilot] = field(default_factory=dict)

    def train_members(self, budget: Budget) -> TrainedMembers:
        """Return the members, reporting progress to `budget` and keeping to its time limit."""
        budget.report_progress(0)
        dataset = self.dataset
        if not dataset.folds.any():  # all rows are duplicates of one
            constant = Member.create_constant(dataset, self.likelihood, self.solver.method.name)
            result = FoldResult(constant, np.arange(len(dataset.y)), np.zeros_like(dataset.y))
            return TrainedMembers([result], constant)
        if GIVEN_FAMILY in self.families:
            return self._train_given_family(budget)
        return TrainedMembers(self._train_default_families(budget), None)

    def train_families(self, families: Sequence[str], budget: Budget) -> list[FoldResult]:
        """Return a member of each of these `families` for the fold of each pilot."""
        tasks = [
            (family, fold)
            for family in families
            if family == ADDITIVE_FAMILY or family in self.families
            for fold in self.pilots
        ]
        budgets = _divide_budget(replace(budget, progress_callback=None), len(tasks))

        def train_member(index: int) -> FoldResult:
            family, fold = tasks[index]
            hyperparameters = self.pilots[fold].hyperparameters
            if family != ADDITIVE_FAMILY:
                hyperparameters = self._learn_hyperparameters(family, fold, budgets[index], None)
            return self._condition_member(family, fold, hyperparameters, Budget())

        results = self.map_tasks(train_member, range(len(tasks)))
        by_family = batched(results, len(self.pilots), strict=True)
        return [result for members in by_family for result in calibrate_means(members)]

    def _train_given_family(self, budget: Budget) -> TrainedMembers:
        """Learn the family on enough folds to validate it, and on all rows unless they are many."""
        fold_size = np.count_nonzero(self.dataset.folds == 0)
        fold_count = min(self.dataset.held_out_fold_count, -(-_MIN_VALIDATION_ROWS // fold_size))
        folds: list[int | None] = [*range(fold_count)]
        if len(self.dataset.X) <= _MAX_REFIT_ROWS:
            folds.append(None)
        results = []
        for fold, fold_budget in zip(folds, _divide_budget(budget, len(folds)), strict=True):
            learning_budget = fold_budget.allocate(0, _LEARNING_FRACTION)
            solving_budget = fold_budget.allocate(_LEARNING_FRACTION, 1, "solving")
            learned = self._learn_hyperparameters(GIVEN_FAMILY, fold, learning_budget, None)
            results.append(self._condition_member(GIVEN_FAMILY, fold or 0, learned, solving_budget))
        return TrainedMembers(results[:fold_count], results[-1].member)

    def _train_default_families(self, budget: Budget) -> list[FoldResult]:
        """Select the families on fold 0, then learn them on the other folds as time allows."""
        fold_count = self.dataset.held_out_fold_count
        calling_thread = threading.get_ident()
        selected: dict[str, Hyperparameters] = {}
        results: dict[tuple[str, int], FoldResult] = {}

        def train_member(task: tuple[str, int]) -> None:
            family, fold = task
            if fold == 0:
                results.update(self._train_first_fold(selected, budget))
            elif family in selected or not selected:
                learned = self._learn_hyperparameters(family, fold, Budget(), selected.get(family))
                results[task] = self._condition_member(family, fold, learned, Budget())
            if fold_count > 1 and threading.get_ident() == calling_thread:
                budget.report_progress(len(results) / (fold_count * len(self.families)))

        # The multi-component family is nearly always selected, so without a time limit its other
        # folds run concurrently with the selection.
        starts_early = MULTI_COMPONENT_FAMILY in self.families and not budget.time_limit
        early_folds = range(fold_count if starts_early else 1)
        self.map_tasks(train_member, [(MULTI_COMPONENT_FAMILY, fold) for fold in early_folds])
        first_tasks = [(family, 0) for family in selected]
        later_tasks = [(family, fold) for family in selected for fold in range(1, fold_count)]
        if budget.elapsed_fraction <= 1 / fold_count:
            self.map_tasks(train_member, [task for task in later_tasks if task not in results])
        return [results[task] for task in first_tasks + later_tasks if task in results]

    def _train_first_fold(
        self, selected: dict[str, Hyperparameters], budget: Budget
    ) -> dict[tuple[str, int], FoldResult]:
        """Return fold 0's members. Other threads read `selected`, so it is filled first."""
        fold_count = self.dataset.held_out_fold_count
        learning_fraction = _LEARNING_FRACTION
        if fold_count > 1:
            budget = replace(budget, progress_callback=None)  # finished members count instead
            if not budget.time_limit:
                learning_fraction = 1 / fold_count
        selected.update(self._select_families(budget.allocate(0, learning_fraction)))
        solving_budget = budget.allocate(learning_fraction, 1, "solving")
        budgets = dict(zip(selected, _divide_budget(solving_budget, len(selected)), strict=True))

        def condition_family(family: str) -> FoldResult:
            return self._condition_member(family, 0, selected[family], budgets[family])

        results = self.map_tasks(condition_family, list(selected))
        return {(result.member.family, 0): result for result in results}

    @backends.with_single_blas_thread
    def _select_families(self, budget: Budget) -> dict[str, Hyperparameters]:
        """Return fold 0's hyperparameters for the families whose stacking weight repays their cost.

        A family yields rough fits before its final one, and is abandoned if one is far behind.
        """
        names = list(self.families)
        row_count, column_count = self.dataset.X.shape
        boundaries = np.linspace(0, 1, len(names) + 1) ** 0.5
        runs = [
            self._run_family(name, 0, budget.allocate(start, stop))
            for name, (start, stop) in zip(names, pairwise(boundaries), strict=True)
        ]
        if self.dataset.held_out_fold_count == 1 or len(runs) == 1:
            first = next(runs[0])
            runs[0] = chain([first], runs[0])
            if len(runs) == 1 or not should_try_single_metric(
                first.kernel, row_count, column_count, self.likelihood
            ):
                return {names[0]: list(runs[0])[-1]}

        training_rows, held_out_rows = self.dataset.split_fold(0)
        held_out_rows = held_out_rows[:_MAX_SELECTION_HELD_OUT_ROWS]
        training = self.dataset.sample[training_rows[:_MAX_SELECTION_TRAINING_ROWS]]
        held_out = self.dataset.sample[held_out_rows]
        sample_size = len(held_out_rows)
        if not self.dataset.has_replicates:
            sample_size = len(np.unique(self.dataset.unit_ids[held_out_rows]))
        weights = held_out.weights * sample_size / held_out.weights.sum()
        latest: dict[int, Hyperparameters] = {}
        predictions = np.zeros((len(runs), *held_out.y.shape))

        def advance_family(index: int) -> bool:
            learned = next(runs[index], None)
            if learned is None:
                return False
            latest[index] = learned
            predictions[index] = predict_out_of_fold(learned, training, held_out.X)
            return True

        is_running = is_selected = np.ones(len(runs), bool)
        while any(self.map_tasks(advance_family, np.flatnonzero(is_running).tolist())):
            family_weights = compute_stacking_weights(list(predictions), held_out.y, weights)
            min_weight = self.config.compute_min_family_weight(row_count) * family_weights.sum()
            is_selected = family_weights >= min(min_weight, family_weights.max())
            losses = weights @ (held_out.y - predictions) ** 2
            log_errors = np.log(losses + 1e-300).mean(axis=1) / 2
            max_log_error = log_errors.min() + self.config.compute_initial_fit_margin(row_count)
            is_running = is_selected | (log_errors <= max_log_error)
        return {names[index]: latest[index] for index in np.flatnonzero(is_selected).tolist()}

    def _run_family(
        self, family: str, fold: int | None, budget: Budget, reference_metric: str | None = None
    ) -> Iterator[Hyperparameters]:
        """Yield the family's successive fits to the rows outside `fold`, or to all for None."""
        dataset = self.dataset
        all_rows = dataset.get_likelihood_sample(self.likelihood, fold or 0)
        working = self.pilots[fold or 0].linearize_sample(all_rows) if self.pilots else None
        sample = dataset.build_learning_sample(working.rows if working else all_rows, fold)
        fine_scales = ()
        if family == MULTI_COMPONENT_FAMILY and "scanned" in self.config.components:
            fine_scales = detect_fine_scales(sample.numeric_X, sample.y)
        context = TrainingContext(
            sample=sample,
            rng=np.random.default_rng(
                [self.seed, 0 if fold is None else fold + 1, *family.encode()]
            ),
            total_weight=dataset.relative_total_weight,
            min_jitter=self.solver.method.jitter,
            budget=budget,
            config=self.config,
            likelihood=self.likelihood,
            member_count=1 if family == GIVEN_FAMILY else dataset.held_out_fold_count,
            fine_scales=fine_scales,
            reference_metric=reference_metric,
        )
        for fit in run_family(self.families[family], context):
            yield working.convert_noise(fit) if working else fit

    @backends.with_single_blas_thread
    def _learn_hyperparameters(
        self, family: str, fold: int | None, budget: Budget, reference: Hyperparameters | None
    ) -> Hyperparameters:
        """Return the final fit. `reference` has seen `fold`, so it gives only the metric's kind."""
        reference_metric = reference.components[0].name if reference else None
        return list(self._run_family(family, fold, budget, reference_metric))[-1]

    def _condition_member(
        self, family: str, fold: int, hyperparameters: Hyperparameters, budget: Budget
    ) -> FoldResult:
        budget.report_progress(0)
        return condition_member(
            solver=self.solver,
            hyperparameters=hyperparameters,
            dataset=self.dataset,
            family=family,
            fold=fold,
            report_progress=budget.report_progress,
            initial_latent=self.pilots[fold].latent if self.pilots else None,
        )

    def map_tasks[Task, Result](
        self, function: Callable[[Task], Result], tasks: Sequence[Task]
    ) -> list[Result]:
        """Run concurrently, unless one member can use all threads or the members are tiny."""
        if self.dataset.held_out_fold_count > 1 and len(self.dataset.X) > _MIN_PARALLEL_ROWS:
            return backends.map_tasks(function, tasks)
        return [function(task) for task in tasks]


def _divide_budget(budget: Budget, part_count: int) -> list[Budget]:
    boundaries = np.linspace(0, 1, part_count + 1)
    return [budget.allocate(start, stop) for start, stop in pairwise(boundaries)]
