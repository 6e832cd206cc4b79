"""What a resource reports about itself."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Stats:
    """A resource's numbers at one moment."""

    used_bytes: int
    """The sizes asked for, of the buffers that are live."""
    reserved_bytes: int
    """What the resource holds from its upstream, in use or not."""
    peak_bytes: int
    """The most that `used_bytes` has been."""
    peak_reserved_bytes: int
    """The most that `reserved_bytes` has been."""
    live_buffers: int
    """The buffers that have not come back."""
    total_buffers: int
    """The buffers handed out so far."""
    free_bytes: int = 0
    """What is reserved and free to be handed out again."""
    largest_gap_bytes: int = 0
    """The largest single piece of `free_bytes`."""
