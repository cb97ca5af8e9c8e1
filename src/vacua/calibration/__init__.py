"""Calibration on out-of-fold predictions: prediction intervals, probabilities and output bounds."""
