"""Readers and writers of table files: CSV, TSV, Parquet and xlsx."""
