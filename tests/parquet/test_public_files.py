import os

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from parquet_support import PUBLIC_FILES, read_like_pyarrow

from memferry.parquet.file import ParquetFile
from memferry.parquet.kinds import is_number

each_file = pytest.mark.parametrize("path", PUBLIC_FILES, ids=lambda path: path.stem)

# The interpreter takes a twentieth of a second for each page, and these have thousands.
FEW_COLUMNS = {
    "alltypes_tiny_pages": ["bool_col"],
    "alltypes_tiny_pages_plain": ["bool_col"],
    "overflow_i16_page_cnt": [],
}


@pytest.mark.skipif("PARQUET_TESTING" not in os.environ, reason="PARQUET_TESTING names no folder")
def test_the_files_were_found():
    assert len(PUBLIC_FILES) > 40


@each_file
def test_the_host_path_equals_pyarrow(cpu, path):
    read_like_pyarrow(path)


@each_file
def test_the_kernels_equal_pyarrow_and_take_every_column_that_they_can(kernels, path):
    table = read_like_pyarrow(path, columns=FEW_COLUMNS.get(path.stem) if kernels.kind == "cpu" else None)
    metadata = pq.read_metadata(path)
    if table.num_rows and metadata.row_group(0).column(0).compression in ("UNCOMPRESSED", "SNAPPY", "ZSTD"):
        for field in table.schema:
            element = field.type.value_type if pa.types.is_list(field.type) else field.type
            assert table.decoded_by[field.name] == ("gpu" if is_number(element) else "host"), (
                table.host_reasons
            )


@each_file
def test_the_statistics_of_other_writers_are_used(path):
    file = ParquetFile(str(path), None)
    assert file.footer.has_sound_statistics(file.layout.leaves)
