"""Conversion of tables to feature matrices, and splitting of their rows into folds."""
