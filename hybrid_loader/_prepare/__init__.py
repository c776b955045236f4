"""Running a function over a source once, and storing its results as Parquet."""
