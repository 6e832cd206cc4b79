"""Joining the wanted parts of a remote file into few requests."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from memferry.sizes import MiB

REQUEST_BYTES = 8 * MiB


@dataclass
class Request[Part]:
    start: int
    end: int
    parts: list[Part]


def joined[Part](spans: Iterable[tuple[int, int, Part]], gap_bytes: int) -> Iterator[Request[Part]]:
    """`spans` has each part's start and end, in order. A part is never cut, however large it is."""
    request: Request[Part] | None = None
    for start, end, part in spans:
        if (
            request
            and request.end <= start <= request.end + gap_bytes
            and end - request.start <= REQUEST_BYTES
        ):
            request.end = end
            request.parts.append(part)
            continue
        if request:
            yield request
        request = Request(start, end, [part])
    if request:
        yield request
