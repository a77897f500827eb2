"""Files that are not plain files on disk: objects in buckets, and images inside Parquet files."""
