"""The Snappy kernel alone, on streams that no Parquet writer would make."""

import numpy as np
import pyarrow as pa
import pytest

import memferry as mf
from memferry.parquet.kernels.records import COLUMN_FIELDS
from memferry.parquet.pipeline import UNSNAP

GUARD = 64


def unsnap(device, streams):
    """For each stream and its size: the bytes, or None if refused. Nothing beside them may be written."""
    memory, blocks = bytearray(), []
    for index, (stream, nbytes) in enumerate(streams):
        blocks.append([len(memory), len(stream), len(memory) + len(stream) + GUARD, nbytes, index, 0])
        memory += stream + b"\xee" * (GUARD + nbytes + GUARD)
    before = np.frombuffer(memory, np.uint8)
    tables = [np.array(blocks), np.zeros((len(streams), len(COLUMN_FIELDS)), np.int64), before]
    on_device = mf.to_device(tables)
    UNSNAP.launch(device.default_stream, (len(blocks),), *[table.ptr for table in on_device])
    _, columns, after = mf.to_host(on_device)
    outputs = []
    for (_, _, start, nbytes, _, _), column in zip(blocks, columns, strict=True):
        outputs.append(None if column.any() else after[start : start + nbytes].tobytes())
        after[start : start + nbytes] = 0xEE
    assert np.array_equal(after, before)
    return outputs


def by_pyarrow(stream, nbytes):
    try:
        return (
            pa.decompress(stream, nbytes, "snappy", asbytes=True)
            if stream.startswith(varint(nbytes))
            else None
        )
    except (OSError, ValueError):
        return None


def varint(number):
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + varint(number >> 7)


def improvised(random, elements):
    """A sound stream with every kind of element, also in longer forms than they need."""
    body, nbytes = bytearray(), 0
    for _ in range(elements):
        kind = random.integers(4) if nbytes else 0
        length = int(random.integers(4, 12) if kind == 1 else random.integers(1, 65))
        distance = int(random.integers(1, min(nbytes, random.choice([3, 2047])) + 1)) if nbytes else 0
        if kind == 0:
            length = int(
                random.choice(
                    [1, 2, length, length, random.integers(1, 5000) if random.random() < 0.1 else 3]
                )
            )
            extra = int(random.integers(2, 5)) if length > 60 or random.random() < 0.05 else 0
            body += (
                bytes([(59 + extra if extra else length - 1) << 2])
                + (length - 1).to_bytes(4, "little")[:extra]
            )
            body += random.bytes(length)
        elif kind == 1:
            body += bytes([1 | (length - 4) << 2 | distance >> 8 << 5, distance & 255])
        else:
            body += bytes([kind | (length - 1) << 2]) + distance.to_bytes(2 if kind == 2 else 4, "little")
        nbytes += length
    return varint(nbytes) + bytes(body), nbytes


@pytest.mark.parametrize(
    "data",
    [
        b"x",
        bytes(70_000),
        b"abc" * 3000,
        np.random.default_rng(0).bytes(70_000),
        np.random.default_rng(0).integers(0, 5000, 2000).tobytes(),
    ],
    ids=len,
)
def test_what_the_library_compresses(kernels, data):
    assert unsnap(kernels, [(pa.compress(data, "snappy", asbytes=True), len(data))]) == [data]


def test_a_window_full_of_the_smallest_elements(kernels):
    assert unsnap(kernels, [(varint(1500) + b"\x00a" * 1500, 1500)]) == [b"a" * 1500]


def test_every_kind_of_element(kernels):
    random = np.random.default_rng(0)
    streams = [improvised(random, 200) for _ in range(300 if kernels.kind == "cuda" else 4)]
    expected = [by_pyarrow(*stream) for stream in streams]
    assert None not in expected
    assert unsnap(kernels, streams) == expected


def test_damaged_streams_are_refused_as_the_library_refuses_them(kernels):
    random, streams = np.random.default_rng(1), []
    for _ in range(5000 if kernels.kind == "cuda" else 100):
        stream, nbytes = improvised(random, 6)
        at = int(random.integers(min(len(stream), 40)))
        streams.append((stream[:at] + random.bytes(1) + stream[at + 1 :][: random.choice([9, 9999])], nbytes))
    huge = b"\xfc\xff\xff\xff\xff", b"\xfc\xfe\xff\xff\x7f", b"\x00a\x03\xff\xff\xff\xff", b"\x00a\x01\x00"
    streams += [(b"\x05" + body, 5) for body in huge]
    expected = [by_pyarrow(*stream) for stream in streams]
    assert 0.2 < expected.count(None) / len(expected) < 0.95
    assert unsnap(kernels, streams) == expected
