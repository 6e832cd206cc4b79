"""`memferry bench parquet`: `read_parquet` on files of many shapes and writers."""
