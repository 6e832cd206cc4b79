"""One pass of a loader: a thread reads windows into slabs, and the training loop cuts those into batches."""

from collections import deque
from collections.abc import Generator
from contextlib import closing
from dataclasses import dataclass
from typing import Any

from memferry.arrays.dtypes import DType
from memferry.backends import discovery
from memferry.backends.device import Device
from memferry.errors import report_slow_path
from memferry.loader import for_jax
from memferry.loader.ahead import ReadAhead
from memferry.loader.assembly import Assembler
from memferry.loader.budget import Budget
from memferry.loader.placing import obstacle_on
from memferry.loader.plan import Plan
from memferry.loader.reading import Reader
from memferry.loader.slabs import Maker, Slab
from memferry.loader.waits import Tally
from memferry.memory.pool import Pool
from memferry.memory.registry import get_resource, using
from memferry.parquet import workers


@dataclass(frozen=True)
class Feed:
    plan: Plan
    rank: int
    reader: Reader
    budget: Budget
    device: Device
    framework: str | None
    offset_dtype: DType

    def batches(self, epoch: int, first: int, tally: Tally) -> Generator[dict[str, Any], None, None]:
        device, batch_size = self.device, self.plan.batch_size
        is_long = self.plan.batch_count >= for_jax.FEWEST_BATCHES_TO_SPLIT
        usual_sizes = [batch_size] * (self.budget.slab_rows // batch_size) if is_long else None
        maker = Maker(self.framework, device.companion("loader"), usual_sizes)
        current_stream = maker.framework.current_stream

        def produce(ahead: ReadAhead) -> Generator[Any, None, None]:
            try:
                yield from self._slabs(maker, epoch, first, ahead)
            finally:
                workers.dismiss()

        ahead = ReadAhead(produce, device, 1, tally)
        slabs: deque[Slab] = deque()
        try:
            with closing(ahead.items(current_stream)) as windows:
                for slabs in windows:
                    while slabs:
                        slab, consumer = slabs.popleft(), current_stream(device)
                        maker.hand_over(slab, consumer, first=True)
                        for batch in maker.batches(slab):
                            if (stream := current_stream(device)) is not consumer and stream != consumer:
                                maker.hand_over(slab, consumer := stream, first=False)
                            yield batch
        finally:
            slabs.clear()  # an error's traceback would keep them

    def _slabs(self, maker: Maker, epoch: int, first: int, ahead: ReadAhead) -> Generator[Any, None, None]:
        """In the background: the slabs that each window completes."""
        share, budget = self.plan.share(self.rank), self.budget
        position = share.start_of(first)
        if position == share.end:
            return
        ahead.enter("read")
        workshop = self._workshop(maker)
        assembler = Assembler(
            self.reader.outputs, self.offset_dtype, share, position, budget.slab_rows, workshop
        )
        resource = get_resource(workshop.stream.device)
        # The default pool would give a large window back to the driver, which makes each read a third slower.
        if budget.recycled_bytes:
            resource = Pool(resource, max_idle_bytes=budget.recycled_bytes)
        has_room = False
        for window in self.plan.windows(share, epoch, position, budget.window_rows):
            ahead.enter("read")
            with using(resource):
                columns = self.reader.read(window.pieces, workshop.stream, budget.scratch_bytes)
            if not has_room:
                ahead.await_room()
            ahead.enter("batch")
            slabs = deque(
                assembler.add(window, columns)
            )  # the loop empties it, and so frees each slab in turn
            del columns
            if workshop is not maker:
                maker.take_over(slabs)
            has_room = not slabs
            if slabs:
                yield slabs

    def _workshop(self, maker: Maker) -> Maker:
        """Where slabs are filled."""
        if self.device.kind == "cpu" or not (reason := obstacle_on(self.device)):
            return maker
        report_slow_path(f"batches are put together on the host: {reason}", warn=True)
        return Maker(None, discovery.device("cpu").companion("loader"))
