"""The fitted model: a weighted sum of members, stacked and calibrated on out-of-fold rows."""
