import pytest
from support import KiB, MiB

import memferry as mf


@pytest.mark.parametrize(
    ("options", "roundings"),
    [
        ({}, {1: 4 * KiB, 4 * KiB + 1: 8 * KiB, 2 * MiB: 2 * MiB, 2 * MiB + 1: 4 * MiB, 5 * MiB: 6 * MiB}),
        ({"page_size": 512, "large_size": "1KiB"}, {1: 512, 1025: 2048}),
        (
            {"rounding": "power2"},
            {1: 256, 4096: 4096, 4097: 8192, 16 * MiB + 1: 32 * MiB, 33 * MiB: 48 * MiB},
        ),
        ({"rounding": "power2", "linear_cutoff": "3KiB"}, {2049: 3 * KiB, 3 * KiB + 1: 6 * KiB}),
        ({"rounding": lambda nbytes: nbytes * 3}, {KiB: 3 * KiB}),
    ],
)
def test_rounding(cpu, options, roundings):
    for nbytes, rounded in roundings.items():
        pool = mf.BucketPool(mf.HostMemory(), **options)
        pool.allocate(nbytes).close()
        assert pool.stats().reserved_bytes == rounded


def test_a_bucket_is_reused_and_never_split(device):
    pool = mf.BucketPool(mf.DriverPool(device))
    addresses = [pool.allocate(nbytes).ptr for nbytes in (MiB + 4096, MiB, MiB + 1, MiB - 1, 16)]
    assert (addresses[2], addresses[3]) == (addresses[0], addresses[1])
    assert pool.upstream.stats().total_buffers == 3
    pool.audit()


@pytest.mark.parametrize("kind", ["device", "host"])
@pytest.mark.parametrize(("reserve", "cached_bytes"), [("5%", MiB), (0, MiB), ("100%", 0)])
def test_the_cache_is_flushed_before_free_memory_falls_under_the_reserve(device, kind, reserve, cached_bytes):
    pool = mf.BucketPool(mf.DriverPool(device) if kind == "device" else mf.HostMemory(), reserve=reserve)
    pool.allocate(MiB).close()
    with pool.allocate(2 * MiB):
        assert pool.stats().free_bytes == cached_bytes


def test_bad_rounding(cpu):
    with pytest.raises(ValueError, match="'page', 'power2' or a function"):
        mf.BucketPool(mf.HostMemory(), rounding="pages")
    with pytest.raises(ValueError, match="cannot be 0"):
        mf.BucketPool(mf.HostMemory(), page_size=0)
    with pytest.raises(ValueError, match="into only 5"):
        mf.BucketPool(mf.HostMemory(), rounding=lambda nbytes: 5).allocate(6)
    with pytest.raises(ZeroDivisionError):
        mf.BucketPool(mf.HostMemory(), rounding=lambda nbytes: 1 // 0).allocate(6)


def test_bins_serve_small_requests_and_the_upstream_the_rest(device):
    upstream = mf.DriverPool(device)
    bins = mf.Binning(["4KiB", 512], upstream)
    small = [bins.allocate(nbytes) for nbytes in (1, 512, 513, 4096)]
    assert (small[1].ptr - small[0].ptr, small[3].ptr - small[2].ptr) == (512, 4096)
    with bins.allocate(4097):
        assert bins.stats().reserved_bytes == upstream.stats().used_bytes == 128 * (512 + 4096) + 4097
    bins.audit()


def test_one_bins_idle_slab_makes_way_for_anothers(device):
    bins = mf.Binning([MiB, 2 * MiB], mf.Limit(mf.DriverPool(device), 2 * MiB))
    bins.allocate(MiB).close()
    bins.allocate(2 * MiB).close()


@pytest.mark.parametrize("bins", [[], [0], range(256, 256 * 70, 256), "4KiB", 4096])
def test_bad_bins(cpu, bins):
    with pytest.raises((TypeError, ValueError), match="bins"):
        mf.Binning(bins, mf.HostMemory())
