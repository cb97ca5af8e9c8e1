"""Kernel sums along permutation paths, for Shapley values. They always run on the host."""

from vacua.backends.cpu.path_loops import accumulate_path_changes

__all__ = ["accumulate_path_changes"]
