"""Fitting and predicting on partitioned tables: Parquet files, memory maps and Dask collections."""
