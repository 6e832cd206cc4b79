"""What `read_parquet` returns."""

from collections.abc import Iterator
from functools import cached_property
from typing import Any

import pyarrow as pa

from memferry.backends.device import Device
from memferry.parquet import export
from memferry.parquet.column import Column, download
from memferry.parquet.narrowing import in_chunks_of


class Table:
    """Columns in device memory, in Arrow's layout. Each owns its memory, and may outlive the table."""

    def __init__(
        self,
        fields: list[Any],
        whole: Any,
        columns: dict[str, Column],
        num_rows: int,
        device: Device,
        host_reasons: dict[str, str],
    ) -> None:
        self._fields, self._whole = fields, whole  # the schema of all columns, for its metadata
        self.num_rows = num_rows
        self.device = device
        self.host_reasons = host_reasons
        """For each column that pyarrow decoded, why the GPU did not."""
        self._columns = columns

    def __repr__(self) -> str:
        return f"<Table of {self.num_rows:,} rows and {len(self._columns):,} columns on {self.device}>"

    def __len__(self) -> int:
        return self.num_rows

    def __iter__(self) -> Iterator[str]:
        return iter(self._columns)

    def __getitem__(self, name: str) -> Column:
        if name not in self._columns:
            raise KeyError(f"the table has no column {name!r}; it has {self.column_names[:20]}")
        return self._columns[name]

    @cached_property
    def schema(self) -> Any:
        """The `pyarrow.Schema` of `to_arrow`."""
        return pa.schema(self._fields, self._whole.metadata)

    @property
    def column_names(self) -> list[str]:
        return list(self._columns)

    @property
    def decoded_by(self) -> dict[str, str]:
        """For each column, "gpu" or "host"."""
        return {name: "host" if name in self.host_reasons else "gpu" for name in self._columns}

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for column in self._columns.values() for array in column.arrays())

    def to_arrow(self) -> Any:
        """A copy on the host, as a `pyarrow.Table`."""
        if not self._columns:
            return pa.table({"": pa.nulls(self.num_rows)}, metadata=self.schema.metadata).select([])
        arrays = download(list(self._columns.values()))
        columns = [
            pa.chunked_array(in_chunks_of(field.type, array), field.type)
            for field, array in zip(self.schema, arrays, strict=True)
        ]
        return pa.Table.from_arrays(columns, schema=self.schema)

    def __arrow_c_schema__(self) -> Any:
        fields = [field.with_type(self._columns[field.name].type) for field in self.schema]
        return pa.schema(fields, self.schema.metadata).__arrow_c_schema__()

    def __arrow_c_device_array__(self, requested_schema: Any = None, **options: Any) -> tuple[Any, Any]:
        rows = Column(pa.struct([]), self.num_rows, 0, self.device, children=tuple(self._columns.values()))
        return self.__arrow_c_schema__(), export.device_array(rows, requested_schema, options)
