"""Graphs from CSV, TSV and Parquet tables and from data frames. It imports pyarrow, so it is imported on first use."""
