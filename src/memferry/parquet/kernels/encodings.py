"""Expanding the encodings that must be read from their start. Each function says if its input was sound."""

import triton
import triton.language as tl

from memferry.parquet.kernels.access import any_of, little_endian, read_varint

DELTA_TILE = tl.constexpr(256)


@triton.jit
def _unpack(data, bit, width, live, most_bytes: tl.constexpr):
    """The numbers of `width` bits that start at `bit`."""
    first, skipped = data + (bit >> 3), bit & 7
    nbytes = (skipped + width + 7) >> 3
    dtype: tl.constexpr = tl.uint32 if most_bytes <= 4 else tl.uint64
    value = little_endian(first, 1, nbytes, live & (width > 0), most_bytes, dtype) >> skipped.to(dtype)
    if most_bytes >= 4:
        top = tl.load(first + most_bytes, live & (nbytes > most_bytes), other=0).to(dtype)
        value |= top << 1 << (8 * most_bytes - 1 - skipped).to(dtype)
    # In two steps, as a shift by a number's whole width is undefined.
    half = (width >> 1).to(dtype)
    return value & ((tl.full((), 1, dtype) << half << (width.to(dtype) - half)) - 1)


@triton.jit
def expand_runs(data, end, width, count, out, most_bytes: tl.constexpr, tile: tl.constexpr):
    """The hybrid of run lengths and bit packing."""
    lane = tl.arange(0, tile)
    at = tl.zeros((), tl.int32)
    done = tl.zeros((), tl.int32)
    while (done < count) & (at <= end):
        header, at = read_varint(data, at, end)
        is_packed = (header & 1) == 1
        run = tl.where(is_packed, (header >> 1) * 8, header >> 1)
        wanted = tl.minimum(run, count - done)
        nbytes = tl.where(is_packed, (header >> 1) * width, (width + 7) >> 3)
        # Some writers leave out the padding of the last eight values.
        is_last = is_packed & (run - wanted < 8) & (wanted == count - done)
        nbytes = tl.where(is_last, (wanted * width + 7) >> 3, nbytes)
        if ((header >> 32) == 0) & (run > 0) & (run < 0x7FFFFFFF) & (nbytes <= end - at):
            taken = wanted.to(tl.int32)
            offset = tl.zeros((), tl.int32)
            if is_packed:
                while offset < taken:
                    live = lane < taken - offset
                    values = _unpack(data + at + (offset >> 3) * width, lane * width, width, live, most_bytes)
                    tl.store(out + done + offset + lane, values.to(out.dtype.element_ty), live)
                    offset += tile
            else:
                value = little_endian(data + at, 1, nbytes, nbytes > 0, most_bytes, tl.int32)
                while offset < taken:
                    tl.store(
                        out + done + offset + lane, value.to(out.dtype.element_ty), lane < taken - offset
                    )
                    offset += tile
            done += taken
            at += nbytes.to(tl.int32)
        else:
            at = end + 1
    return done == count


@triton.jit
def _read_signed(data, at, end, stored_width):
    zigzag, after = read_varint(data, at, end)
    too_wide = (stored_width == 4) & (((zigzag >> 32) != 0) | (after > at + 5))
    return ((zigzag >> 1) & 0x7FFFFFFFFFFFFFFF) ^ -(zigzag & 1), tl.where(too_wide, end + 1, after)


@triton.jit
def expand_deltas(data, end, stored_width, count, out):
    """DELTA_BINARY_PACKED. A block's miniblocks adjoin, so a sum over widths finds each delta."""
    block_size, at = read_varint(data, tl.zeros((), tl.int32), end)
    miniblocks, at = read_varint(data, at, end)
    total, at = read_varint(data, at, end)
    previous, at = _read_signed(data, at, end, stored_width)
    is_sound = (block_size > 0) & (block_size <= 1 << 24) & (miniblocks > 0) & (miniblocks <= block_size)
    miniblocks = tl.where(is_sound, miniblocks, 1).to(tl.int32)
    each = block_size.to(tl.int32) // miniblocks
    is_sound &= (
        (total == count) & (block_size % 128 == 0) & (each % 32 == 0) & (each * miniblocks == block_size)
    )
    at = tl.where(is_sound, at, end + 1)
    tl.store(out, previous)
    done = tl.full((), 1, tl.int32)
    while (done < count) & (at <= end):
        least, at = _read_signed(data, at, end, stored_width)
        widths = data + at
        at += miniblocks
        in_block = tl.minimum(each * miniblocks, count - done)
        padded = (in_block + each - 1) // each * each
        offset = tl.zeros((), tl.int32)
        while (offset < padded) & (at <= end):
            index = offset + tl.arange(0, DELTA_TILE)
            live = index < in_block
            width = tl.load(widths + index // each, index < padded, other=0).to(tl.int32)
            nbytes = tl.sum(width, 0) >> 3
            if any_of(width > 8 * stored_width) | (nbytes > end - at):
                at = end + 1
            else:
                packed = _unpack(data + at, tl.cumsum(width, 0) - width, width, live, 8)
                deltas = tl.where(live, packed.to(tl.int64, bitcast=True) + least, 0)
                tl.store(out + done + index, previous + tl.cumsum(deltas, 0), live)
                previous += tl.sum(deltas, 0)
                at += nbytes
            offset += DELTA_TILE
        done += in_block
    return at <= end
