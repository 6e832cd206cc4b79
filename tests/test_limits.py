"""What docs/limits.md states: a file past a limit is refused in little memory and time."""

import json
import sys

import numpy as np
import pytest
from snappy_support import varint
from support import GiB, MiB, run_python

import memferry as mf
from memferry.memory.trace_format import HEADER, MAGIC

REFUSE = """
import json, os, resource, time
import memferry as mf, memferry.parquet.reader
from memferry.traces.reading import read_trace

mf.configure(default_device="cpu:0")
mf.device()
with open("/proc/self/statm") as statm:
    most_bytes = int(statm.read().split()[0]) * resource.getpagesize() + (128 << 20)
resource.setrlimit(resource.RLIMIT_AS, (most_bytes, most_bytes))
resource.setrlimit(resource.RLIMIT_CPU, (int(time.process_time()) + 10, resource.RLIM_INFINITY))
outcomes = {}
for file in os.scandir(os.environ["FOLDER"]):
    try:
        {"parquet": mf.read_parquet, "trace": read_trace}.get(file.name.split(".")[1], mf.load)(file.path)
    except Exception as error:
        outcomes[file.name] = repr(error)
print(json.dumps(outcomes))
"""


def parquet(*footer):
    """As in all the files here, a number stands for so many zeros."""
    nbytes = sum(part if isinstance(part, int) else len(part) for part in footer)
    return [b"PAR1", *footer, nbytes.to_bytes(4, "little") + b"PAR1"]


def structs(count):
    return b"\xfc" + varint(count)


def nested_schema(levels):
    group, leaf = b"\x35\x00\x18\x01a\x15\x02\x00", b"\x15\x02\x25\x00\x18\x01a\x00"
    return parquet(b"\x15\x02\x19", structs(levels + 1), group * levels, leaf, b"\x16\x00\x19\x0c\x00")


def safetensors(header):
    return [len(header).to_bytes(8, "little"), header.encode()]


def saved_tree(text):
    return safetensors(json.dumps({"__metadata__": {"memferry": f'{{"version":1,"tree":{text}}}'}}))


def npy(header):
    return [b"\x93NUMPY\2\0", len(header).to_bytes(4, "little"), header]


def with_shape(shape):
    return safetensors(f'{{"a":{{"dtype":"U8","shape":{shape},"data_offsets":[0,0]}}}}')


CHUNKS = [b"\x19", structs(10**6), 10**6, b"\x26\x00\x00"] * 8
# From 3.14 the JSON parser takes a value that is too deep to print.
DEEP_SHAPE = "nested too deeply to show" if sys.version_info >= (3, 14) else "damaged header"
PAST = {
    "footer.parquet": (parquet(512 * MiB + 1), "the limit is 512 MiB"),
    "groups.parquet": (parquet(b"\x49", structs(10**6 + 1), 2 * MiB), "1,000,001 row groups"),
    "fields.parquet": (parquet(b"\x29", structs(10**6 + 1), 2 * MiB), "1,000,001 fields"),
    "chunks.parquet": (parquet(b"\x49", structs(8), *CHUNKS, 24 * MiB), "footer is damaged"),
    "repeats.parquet": (parquet(b"\x06\x06\x00" * 10**7), "footer is damaged"),
    "schema.parquet": (nested_schema(201), "more than 200 levels"),
    "stack.parquet": (nested_schema(500_000), "more than 200 levels"),
    "thrift.parquet": (parquet(b"\x1c" * MiB), "footer is damaged"),
    "header.safetensors": ([(10**8 + 1).to_bytes(8, "little"), b"{", 10**8], "the limit is 100,000,000"),
    "json.safetensors": (safetensors('{"a":' * MiB), "damaged header"),
    "shape.safetensors": (with_shape("[" + '{"a":' * 47_500 + "0" + "}" * 47_500 + "]"), DEEP_SHAPE),
    "dimensions.safetensors": (with_shape([0] * 65), "at most 64"),
    "tree.safetensors": (saved_tree('["list",' * 202 + "1" + "]" * 202), "more than 200 levels"),
    "index.json": ([10**8 + 1], "limit of 100,000,000"),
    "header.npy": ([b"\x93NUMPY\2\0\xff\xff\xff\xff", 4 * GiB], "the limit is 524,288"),
    "nesting.npy": (npy(b"[" * 500_000), "damaged header"),
    "other.trace": ([GiB], "neither"),
    "version.trace": ([HEADER.pack(MAGIC, 2, 0, 0), GiB], "version 2"),
}


def write(path, parts):
    with open(path, "wb") as file:
        for part in parts:
            file.seek(part, 1) if isinstance(part, int) else file.write(part)
        file.truncate()
    return path


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    folder = tmp_path_factory.mktemp("limits")
    paths = [write(folder / name, parts) for name, (parts, _) in PAST.items()]
    yield json.loads(run_python(REFUSE, FOLDER=str(folder)))
    for path in paths:
        path.unlink()


@pytest.mark.parametrize("name", PAST)
def test_past_a_limit(outcomes, name):
    assert outcomes[name].startswith("FormatError")
    assert PAST[name][1] in outcomes[name]


def test_at_the_limits(cpu, tmp_path):
    assert mf.load(write(tmp_path / "a", with_shape([0] * 64)))["a"].shape == (0,) * 64
    assert len(mf.read_parquet(write(tmp_path / "b", nested_schema(99))).to_arrow()) == 0
    tree = np.arange(3)
    for _ in range(200):
        tree = [tree]
    mf.save(path := tmp_path / "c.safetensors", tree)
    assert repr(mf.to_host(mf.load(path))) == repr(mf.load(path, out=tree))
    with pytest.raises(ValueError, match="more than 200 levels"):
        mf.save(path, [tree])
