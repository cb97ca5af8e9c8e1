"""The result of a solve: a function represented as sums of kernels centered at training rows."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from vacua import backends
from vacua.backends import Points

CLUSTERS_PER_QUERY = 2  # a prediction is the mean over this many nearest clusters


class ClusterQuery(NamedTuple):
    """The contribution of one cluster to the predictions at a set of query points.

    Attributes:
        query_indices: The query points that have this cluster among their nearest.
        center_indices: The training rows at which the cluster's kernels are centered.
        alpha: Their coefficients, divided by the number of clusters that a prediction averages.
    """

    query_indices: np.ndarray
    center_indices: np.ndarray
    alpha: np.ndarray


@dataclass(frozen=True)
class LocalExpansions:
    """One kernel expansion per cluster, each of which applies near its anchor.

    Expansion c is Σ_j alpha[j] k(·, training row center_indices[j]), over
    cluster_offsets[c] ≤ j < cluster_offsets[c + 1].

    Attributes:
        anchors: The transformed features of each cluster's anchor, of shape (clusters, features).
        cluster_offsets: The start of each cluster's terms, of shape (clusters + 1,).
        center_indices: The training row of each term, of shape (terms,).
        alpha: The coefficients, of shape (terms, targets).
    """

    anchors: np.ndarray
    cluster_offsets: np.ndarray
    center_indices: np.ndarray
    alpha: np.ndarray

    @property
    def clusters_per_query(self) -> int:
        """The number of clusters that one prediction averages."""
        return min(CLUSTERS_PER_QUERY, len(self.anchors))

    def iterate_clusters(self, queries: Points) -> Iterator[ClusterQuery]:
        """Yield a `ClusterQuery` for each cluster that is among the nearest to any of `queries`."""
        nearest_anchors = backends.find_nearest_neighbors(
            queries, queries.with_rows(self.anchors), self.clusters_per_query
        )
        queries_by_cluster = group_rows_by_anchor(nearest_anchors, len(self.anchors))
        for cluster, query_indices in enumerate(queries_by_cluster):
            if len(query_indices):
                terms = slice(self.cluster_offsets[cluster], self.cluster_offsets[cluster + 1])
                alpha = self.alpha[terms] / self.clusters_per_query
                yield ClusterQuery(query_indices, self.center_indices[terms], alpha)


@dataclass(frozen=True)
class Expansion:
    """F(x) = Σ_j alpha[j] k(x, training row center_indices[j]), plus the local expansions near x.

    Attributes:
        center_indices: The training rows at which the kernels are centered, of shape (m,).
        alpha: The coefficients, of shape (m, targets).
        local: The fine-scale correction, if there is one.
        fitted_values: F at the training rows, of shape (n, targets), if the solver obtained it
            as a by-product. It is not saved in a model file.
        centers: In a compressed model, the centers as kernel inputs, of shape (m, columns). They
            are not rows, so `center_indices` is then empty.
    """

    center_indices: np.ndarray
    alpha: np.ndarray
    local: LocalExpansions | None = None
    fitted_values: np.ndarray | None = None
    centers: np.ndarray | None = None

    @property
    def evaluations_per_query(self) -> int:
        """The approximate number of kernel evaluations in one prediction."""
        if self.local is None:
            return len(self.alpha)
        anchor_count = len(self.local.anchors)
        local_term_count = CLUSTERS_PER_QUERY * len(self.local.center_indices) // anchor_count
        return len(self.center_indices) + anchor_count + local_term_count


def group_rows_by_anchor(nearest_anchors: np.ndarray, anchor_count: int) -> list[np.ndarray]:
    """Invert a table of nearest anchors.

    Args:
        nearest_anchors: The indices of each row's anchors, of shape (rows, anchors per row).
        anchor_count: The total number of anchors.

    Returns:
        For each anchor, the ascending indices of the rows that list it.
    """
    anchor_indices = nearest_anchors.ravel()
    rows = np.argsort(anchor_indices, kind="stable") // nearest_anchors.shape[1]
    row_counts = np.bincount(anchor_indices, minlength=anchor_count)
    return np.split(rows, row_counts.cumsum()[:-1])
