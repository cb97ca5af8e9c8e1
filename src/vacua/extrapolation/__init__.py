"""Predictions beyond the training range of a numeric or date column."""
