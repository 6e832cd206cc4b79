"""Parquet, decoded on the GPU where that can be done and by pyarrow where it cannot."""

from memferry.errors import import_extra

import_extra("pyarrow", "parquet")
