"""The training rows outside the in-memory sample, as blocks that a solver can reduce or fetch."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from vacua import backends
from vacua.backends import Points
from vacua.backends.threads import compute_chunk_slices
from vacua.distributed.partitions import PARTITION_ROW_COUNT, PartitionedTable, take_rows
from vacua.distributed.row_errors import remap_row_errors
from vacua.distributed.schedulers import Task
from vacua.ensemble.dataset import Dataset
from vacua.preprocessing.encoder import Encoder
from vacua.solvers.blocks import RowBlock
from vacua.solvers.hyperparameters import Hyperparameters
from vacua.solvers.posterior import Posterior

# Limits on the rows' kernel features. Above the first, each solver step reads a file again.
MAX_PERSISTED_BYTES = 1e9
MAX_FETCHED_BYTES = 5e8  # of rows that are brought into memory for the fine scale

# Maps a partition's y to floats of shape (rows, targets).
type TargetEncodingFunction = Callable[[np.ndarray], np.ndarray]


@dataclass(frozen=True)
class RemainingRows:
    """The rows of a partitioned table that are not in the in-memory sample.

    Attributes:
        X: The whole table's inputs.
        y: Its targets, partitioned like `X`.
        weight_tasks: A task for each partition's weights, or None for each if there are none.
        sampled_indices: The sorted indices of the rows that are in the sample.
        weight: The total weight of the remaining rows.
    """

    X: PartitionedTable
    y: PartitionedTable
    weight_tasks: list[Task]
    sampled_indices: np.ndarray
    weight: float


@dataclass(frozen=True)
class RowStreamFactory:
    """Creates a `RowStream` of the remaining rows for each kernel. Implements `OutOfCoreRows`."""

    remaining_rows: RemainingRows
    encode_targets: TargetEncodingFunction

    @property
    def weight(self) -> float:
        """The total weight of the remaining rows."""
        return self.remaining_rows.weight

    @property
    def sampled_indices(self) -> np.ndarray:
        """The index in the whole table of each row of the in-memory sample."""
        return self.remaining_rows.sampled_indices

    def __call__(
        self,
        encoder: Encoder,
        dataset: Dataset,
        hyperparameters: Hyperparameters,
        pilot: Posterior | None,
    ) -> RowStream:
        """Return the remaining rows as seen by the `encoder`, `dataset` and `hyperparameters`.

        A likelihood that is not quadratic is linearized at the mean of the posterior `pilot`.
        """
        return RowStream(
            self.remaining_rows, encoder, self.encode_targets, dataset, hyperparameters, pilot
        )


class _CoarseMean(NamedTuple):
    """A posterior mean without its local expansions, which is small enough to send to workers."""

    centers: Points
    alpha: np.ndarray
    intercept: np.ndarray | float


@dataclass(frozen=True)
class _BlockReader:
    """Converts partitions to blocks on a worker. Its `dataset` has the scalers and no rows."""

    encoder: Encoder
    encode_targets: TargetEncodingFunction
    dataset: Dataset
    typical_weight: float
    hyperparameters: Hyperparameters
    centers: Points
    pilot: _CoarseMean | None

    def read_other_rows(
        self, X: Any, y: Any, weights: Any, row_offset: int, excluded_rows: np.ndarray
    ) -> RowBlock:
        """Like `read_rows`, for all rows of the partition other than `excluded_rows`."""
        row_indices = np.delete(np.arange(len(X)), excluded_rows)
        return self.read_rows(X, y, weights, row_offset, row_indices)

    def read_rows(
        self, X: Any, y: Any, weights: Any, row_offset: int, row_indices: np.ndarray
    ) -> RowBlock:
        """Return the block of those `row_indices` that have a positive weight and all targets.

        `X`, `y` and any `weights` are one partition, which starts at `row_offset` in the table.
        """
        weights = np.ones(len(X)) if weights is None else np.asarray(weights, float)
        row_indices = row_indices[weights[row_indices] > 0]

        kernel = self.hyperparameters.kernel
        target_scaler = self.dataset.target_scaler
        features = np.empty((len(row_indices), self.centers.rows.shape[1]), self.centers.dtype)
        residuals = np.empty((len(row_indices), len(target_scaler.center)))
        curvatures = np.ones(len(row_indices))
        for chunk in compute_chunk_slices(len(row_indices), PARTITION_ROW_COUNT):
            chunk_indices = row_indices[chunk]
            with remap_row_errors(row_offset + chunk_indices):
                encoded_rows = self.encoder.transform(take_rows(X, chunk_indices))
                targets = self.encode_targets(np.asarray(take_rows(y, chunk_indices)))
            inputs = self.dataset.feature_scaler.transform(encoded_rows)
            targets = targets[:, self.dataset.target_indices]
            if self.pilot:
                targets, curvatures[chunk] = self._linearize_likelihood(inputs, targets, self.pilot)
            else:
                targets = target_scaler.transform(targets)
            residuals[chunk] = targets
            features[chunk] = kernel.transform_inputs(inputs, features.dtype).rows

        row_weights = weights[row_indices] * curvatures / self.typical_weight
        has_targets = ~np.isnan(residuals).any(axis=1)
        if not has_targets.all():
            features = features[has_targets]
            residuals = residuals[has_targets]
            row_weights = row_weights[has_targets]
        ridge = self.hyperparameters.compute_ridge(row_weights)
        return RowBlock(self.centers.with_rows(features), residuals, ridge, self.centers)

    def _linearize_likelihood(
        self, inputs: np.ndarray, y: np.ndarray, pilot: _CoarseMean
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the working targets less the intercept, and the curvatures, at `pilot`'s values.

        Where the likelihood was chosen by the sample, a target outside its support is left to the
        least-squares members, and is returned as missing.
        """
        kernel, likelihood = self.hyperparameters.kernel, self.hyperparameters.likelihood
        means = backends.multiply_gram(kernel.transform_inputs(inputs), pilot.centers, pilot.alpha)
        latent = means + pilot.intercept
        is_supported = likelihood.is_in_support(y)
        y = np.where(is_supported, y, likelihood.apply_inverse_link(latent))
        response = likelihood.compute_working_response(y, latent)
        return np.where(
            is_supported, response.targets - pilot.intercept, np.nan
        ), response.curvatures


@dataclass(frozen=True)
class RowStream:
    """The remaining rows under one kernel. Implements the solvers' `StreamedRows`."""

    remaining_rows: RemainingRows
    encoder: Encoder
    encode_targets: TargetEncodingFunction
    dataset: Dataset
    hyperparameters: Hyperparameters
    pilot: Posterior | None

    @property
    def effective_row_count(self) -> float:
        """The number of rows of typical weight that have the same total weight."""
        return self.dataset.streamed_weight / self.dataset.typical_weight

    def create_block_reducer(self, centers: Points) -> Callable[..., np.ndarray]:
        """Return a function that sums `function(block, *arguments)` over all partitions' blocks.

        The blocks refer to these `centers`. They are computed once if they are on Dask's workers or
        fit in memory, and otherwise again for each sum.
        """
        table = self.remaining_rows.X
        scheduler = table.scheduler
        sampled_indices = self.remaining_rows.sampled_indices
        blocks = self._delay_blocks(_BlockReader.read_other_rows, sampled_indices, centers)
        total_bytes = len(table) * self._count_row_bytes(centers)
        memory_limit = min(MAX_PERSISTED_BYTES, backends.get_free_memory() / 4)
        if scheduler.is_remote or total_bytes < memory_limit:
            blocks = scheduler.persist(blocks)

        def reduce_blocks(function: Callable[..., np.ndarray], *arguments: Any) -> np.ndarray:
            return scheduler.compute_sum(scheduler.map_partitions(function, blocks, *arguments))

        return reduce_blocks

    def sample_block(self, count: int, centers: Points) -> RowBlock:
        """Return at most `count` random remaining rows as one block in memory, for these `centers`.

        They are drawn by their indices in the whole table, so the partitioning has no effect.
        """
        table = self.remaining_rows.X
        sampled_indices = self.remaining_rows.sampled_indices
        remaining_count = len(table) - len(sampled_indices)
        affordable_count = int(MAX_FETCHED_BYTES // self._count_row_bytes(centers))
        count = min(count, remaining_count, affordable_count)
        rng = np.random.default_rng(0)
        ranks = np.sort(rng.choice(remaining_count, count, replace=False, shuffle=False))
        # A row's index is its rank among the remaining rows, plus the sampled rows before it.
        remaining_before_sampled = sampled_indices - np.arange(len(sampled_indices))
        row_indices = ranks + remaining_before_sampled.searchsorted(ranks, "right")

        tasks = self._delay_blocks(_BlockReader.read_rows, row_indices, centers)
        blocks = table.scheduler.compute(tasks)
        features = np.concatenate([block.points.rows for block in blocks])
        y = np.concatenate([block.y for block in blocks])
        ridge = np.concatenate([block.ridge for block in blocks])
        return RowBlock(centers.with_rows(features), y, ridge, centers)

    def _delay_blocks(
        self, read_block: Callable[..., RowBlock], row_indices: np.ndarray, centers: Points
    ) -> list[Task]:
        """Return a task for each partition's block, read with its part of the `row_indices`."""
        rows = self.remaining_rows
        scheduler = rows.X.scheduler
        coarse_mean = None
        if self.pilot:
            _, pilot_centers, alpha = self.pilot.kernel_expansion
            coarse_mean = _CoarseMean(pilot_centers[:], alpha, self.pilot.intercept)
        reader = _BlockReader(
            encoder=self.encoder,
            encode_targets=self.encode_targets,
            dataset=self.dataset.drop_rows(),
            typical_weight=self.dataset.typical_weight,
            hyperparameters=self.hyperparameters,
            centers=centers[:],
            pilot=coarse_mean,
        )
        shared_reader = scheduler.broadcast(reader)
        partitions = zip(
            rows.X.tasks,
            rows.y.tasks,
            rows.weight_tasks,
            rows.X.row_offsets[:-1],
            rows.X.split_row_indices(row_indices),
            strict=True,
        )
        return [
            scheduler.delay(read_block, shared_reader, X, y, weights, offset, indices)
            for X, y, weights, offset, indices in partitions
        ]

    def _count_row_bytes(self, centers: Points) -> int:
        """Return the size of one row's features, targets and ridge."""
        return centers.rows[0].nbytes + 8 * len(self.dataset.target_scaler.center) + 8
