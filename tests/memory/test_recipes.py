import numpy as np
import pytest
from support import MiB, run_python

import memferry as mf


@pytest.fixture(autouse=True)
def settings_put_back(cpu):
    yield
    mf.configure(device_pool=None, pinned_pool=None, host_pool=None, pooling=None)


def stack(*place):
    resource, names = mf.get_resource(*place), []
    while resource is not None:
        names.append(type(resource).__name__)
        resource = resource.upstream
    return " ".join(names)


@pytest.mark.parametrize(
    ("recipe", "expected"),
    [
        ("pool", "Pool DriverPool"),
        ("max_bytes=8MiB", "Pool DriverPool"),
        (" Bucket, rounding = power2 ", "BucketPool DriverPool"),
        ("binning,bins=1KiB:4KiB", "Binning Pool DriverPool"),
        ("driver,release_threshold=1GiB", "DriverPool"),
        ("none", "DeviceMemory"),
        ("none,max_bytes=8MiB", "Limit DeviceMemory"),
    ],
)
def test_live_arrays_stay_valid_when_the_pool_changes(recipe, expected):
    before = mf.to_device(np.arange(9))
    mf.configure(device_pool=recipe)
    assert stack() == expected
    assert mf.to_host(mf.to_device(before)).tolist() == list(range(9))
    if "max_bytes" in recipe:
        with pytest.raises(mf.OutOfMemory, match="cap is 8 MiB"):
            mf.empty(9 * MiB, "uint8")


def test_one_device_or_all():
    mf.configure(device="cpu:1", device_pool="bucket")
    assert (stack("cpu:0"), stack("cpu:1")) == ("Pool DriverPool", "BucketPool DriverPool")
    mf.configure(device_pool="none")
    assert stack("cpu:0") == stack("cpu:1") == "DeviceMemory"
    with pytest.raises(TypeError, match="for one device"):
        mf.configure(device="cpu:1", host_pool="none")


def test_one_switch_turns_pooling_off_and_keeps_the_pinned_cap():
    mf.configure(pooling=False)
    assert [stack(None, kind) for kind in ("device", "pinned", "host")] == [
        "DeviceMemory",
        "Limit PinnedMemory",
        "HostMemory",
    ]


@pytest.mark.parametrize(
    ("options", "choices"),
    [
        ({"device_pool": "buckets"}, "pool, bucket, binning, driver, none"),
        ({"host_pool": "driver"}, "pool, bucket, binning, none"),
        ({"pinned_pool": "pool,rounding=page"}, "max_bytes, max_idle_bytes, initial_bytes"),
        ({"device_pool": "bucket,rounding=pow2"}, "page, power2"),
        ({"device_pool": "max_bytes=lots"}, "'2GiB'"),
        ({"device_pool": "bucket,page_size=0"}, "cannot be 0"),
        ({"host_pool": "bucket,reserve=5"}, "host_pool.*'5%'"),
        ({"host_pool": "max_bytes=0.5"}, "'50%'"),
        ({"device_pool": "none", "pooling": "nope"}, "on, true, 1, off"),
    ],
)
def test_a_misspelt_value_lists_the_choices_and_changes_nothing(options, choices):
    before = mf.get_resource()
    with pytest.raises(ValueError, match=choices):
        mf.configure(**options)
    assert mf.get_resource() is before


def test_the_environment_chooses_and_info_shows_it():
    code = "from memferry.cli.info import gather; print(*gather()['resources'].values(), sep='\\n')"
    lines = run_python(
        code, MEMFERRY_DEVICE_POOL="bucket,rounding=power2,max_bytes=1GiB", MEMFERRY_HOST_POOL="none"
    )
    assert lines.startswith("BucketPool(DriverPool(), rounding=power2, max_bytes=1 GiB")
    assert lines.endswith("HostMemory()")
    assert "Pool" not in run_python(code, MEMFERRY_POOLING="off")


@pytest.mark.parametrize("pool_type", ["pool", "bucket", "binning"])
def test_every_pool_type_keeps_to_its_idle_limit(pool_type):
    mf.configure(device_pool=f"{pool_type},max_idle_bytes=16MiB")
    buffers = [mf.get_resource().allocate(MiB) for _ in range(100)]
    del buffers
    assert mf.get_resource().stats().reserved_bytes <= 16 * MiB


def test_tracing_keeps_the_resource_in_force(tmp_path):
    own = mf.get_resource()
    mf.configure(trace=tmp_path / "first.trace")
    mf.configure(trace=tmp_path / "second.trace")
    assert mf.get_resource().upstream is own
    mf.configure(trace=None)
    assert mf.get_resource() is own
