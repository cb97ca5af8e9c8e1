"""Additive kernels: multiple kernel learning, and sums of ridge functions."""
