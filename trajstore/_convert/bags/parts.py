"""The second pass over a recording, which gives its steps in parts of bounded size.

Blocks are read in the order of their earliest messages, wherever they lie in their files. So every
sample that is earlier than the next block has arrived, and the steps before that can be given.
"""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, closing
from typing import Any, NamedTuple

import numpy as np

from trajstore._arrays import Array, Ints
from trajstore._columns import images, signals
from trajstore._columns.kinds import kind_of
from trajstore._columns.malformed import MalformedError
from trajstore._columns.schema import Column
from trajstore._columns.signals import CLOCK_COLUMN, Aligner
from trajstore._columns.sparse import SampleRun
from trajstore._columns.stills import CameraPngCodec
from trajstore._columns.values import StoredValues, store
from trajstore._convert.bags.containers import Block, Container
from trajstore._convert.bags.decoders import decoder_for
from trajstore._convert.bags.recordings import Recording
from trajstore._convert.bags.scanning import messages_in, path_of
from trajstore._convert.bags.topics import Topic
from trajstore._convert.reader import read_errors

_LATEST = np.iinfo(np.int64).max
_PLACES_PER_BLOCK = 2**36  # More than any block has, so that places rise from block to block.
_TIME_BYTES = 8
_CELL_BYTES = 56  # What each signal takes at each step.


class TopicColumn(NamedTuple):
    """Where a column comes from, and what it is in the store."""

    path: str
    """That of its topic."""
    key: str
    column: Column
    needs_codec: bool = False


class _Arrived(NamedTuple):
    times: Ints
    order: Ints
    """Rises with the position in the recording's files."""
    sizes: Ints
    values: Array


class _Queue:
    """The samples of one column that have been read, and not yet given to a step."""

    def __init__(self, name: str, origin: TopicColumn, topic: Topic) -> None:
        self.origin, self.converter = origin, topic.converter(origin.key, name)
        self.size = 0
        self._aligner = Aligner(name, origin.column)
        self._arrived: list[_Arrived] = []
        self._is_sorted = True

    def add(self, times: Ints, order: Ints, values: Array) -> None:
        least = self.origin.column._row_bytes if self.origin.column.kind == "tensor" else 0
        sizes = np.maximum(self.converter.sizes(values), least) + _TIME_BYTES
        self._arrived.append(_Arrived(times, order, sizes, values))
        self.size += int(sizes.sum())
        self._is_sorted = False

    def waiting(self) -> _Arrived | None:
        """All the samples, in order."""
        if not self._is_sorted:
            times, order, sizes, values = map(np.concatenate, zip(*self._arrived, strict=True))
            rows = np.lexsort([order] if self.converter.keeps_file_order else [order, times])
            self._arrived = [_Arrived(np.sort(times), order[rows], sizes[rows], values[rows])]
            self._is_sorted = True
        return self._arrived[0] if self._arrived else None

    def take(self, steps: Ints, ends: bool) -> StoredValues:
        """The column at the next `steps`. If the recording `ends`, they get all that is left."""
        if waiting := self.waiting():
            count = len(waiting.times) if ends else waiting.times.searchsorted(steps[-1], "right")
            times, converted = self.converter(waiting.times[:count], waiting.values)
            if len(times):
                name, plain = self.converter.name, self.origin.column._required
                values = store(name, plain, converted, 1, trusted=False)
                if self.origin.needs_codec and kind_of(plain).has_files:
                    values = images.encode(plain, CameraPngCodec(images.LOSSLESS), values)
                samples = SampleRun(values, times)
                self._aligner = self._aligner.with_samples(signals.unaligned(samples))
            rest = _Arrived(*(array[count:].copy() for array in waiting))
            self._arrived, self.size = [rest] * bool(len(rest.times)), int(rest.sizes.sum())
        cells, self._aligner = self._aligner.take(steps, ends=ends)
        return StoredValues(self.origin.column, cells, step_times=steps)


class Parts:
    """The columns of a recording, for some steps at a time. A part has about `part_bytes`."""

    def __init__(
        self,
        recording: Recording,
        topics: Mapping[str, Topic],
        origins: Mapping[str, TopicColumn],
        uses_headers: bool,
        part_bytes: float,
    ) -> None:
        self._recording, self._topics = recording, topics
        self._uses_headers, self._part_bytes = uses_headers, part_bytes
        self._queues = {name: _Queue(name, x, topics[x.path]) for name, x in origins.items()}
        self._by_key = {queue.origin[:2]: queue for queue in self._queues.values()}
        self._paths = {origin.path for origin in origins.values()}
        self._steps = recording.steps  # Those that are still to be given.

    def __iter__(self) -> Iterator[dict[str, Any]]:
        schedule = self._schedule()
        last_blocks = {path: at for at, (*_, paths) in enumerate(schedule) for path in paths}
        with ExitStack() as stack:
            current, opened = None, None
            for at, (earliest, order, container, position, _) in enumerate(schedule):
                unfinished = {path for path, last in last_blocks.items() if last >= at}
                while count := self._full_part(self._settled(earliest, unfinished)):
                    yield self._take(count)
                with read_errors(container.location):
                    if container is not current:
                        stack.close()
                        current, opened = container, stack.enter_context(container.open())
                    with closing(container.blocks(opened, position)) as blocks:
                        self._add(container, next(blocks), order)
        while len(self._steps):
            yield self._take(self._full_part(_LATEST) or len(self._steps))

    def _schedule(self) -> list[tuple[int, int, Container, int, set[str]]]:
        """For each block that is needed: its earliest time, number, file, position and topics."""
        blocks = [(file.container, x) for file in self._recording.files for x in file.blocks]
        schedule = []
        for order, (container, block) in enumerate(blocks):
            if paths := self._paths & block.earliest.keys():
                earliest = min(block.earliest[path][self._uses_headers] for path in paths)
                schedule.append((earliest, order, container, block.position, paths))
        return sorted(schedule, key=lambda entry: entry[:2])

    def _add(self, container: Container, block: Block, order: int) -> None:
        for messages in messages_in(container, block):
            path = path_of(messages.channel.topic)
            if path not in self._paths or not self._topics[path].takes(messages.channel.type):
                continue
            try:
                decoded = decoder_for(messages.channel)(messages.data)
            except MalformedError:  # The plan has told of these.
                continue
            stamps = decoded.stamps() if self._uses_headers else None
            times = messages.logged if stamps is None else stamps
            places = order * _PLACES_PER_BLOCK + messages.places
            for key, rows, values in self._topics[path].column_values(decoded):
                if queue := self._by_key.get((path, key)):
                    queue.add(times[rows], places[rows], values)

    def _settled(self, earliest: int, unfinished: set[str]) -> int:
        """The time before which steps can be given, if the next block begins at `earliest`."""
        limit = earliest
        for queue in self._queues.values():
            needs_more = queue.converter.lookahead and queue.origin.path in unfinished
            if needs_more and (waiting := queue.waiting()):
                usable = int(waiting.times.searchsorted(earliest)) - queue.converter.lookahead
                limit = min(limit, int(waiting.times[max(usable, 0)]))
        return limit

    def _full_part(self, limit: int) -> int:
        """How many steps before `limit` fill a part, or 0. The last step is never among them."""
        steps = self._steps[:-1][: self._steps.searchsorted(limit)]
        step_bytes = _TIME_BYTES + _CELL_BYTES * len(self._queues)
        waiting_bytes = sum(queue.size for queue in self._queues.values())
        if not len(steps) or waiting_bytes + step_bytes * len(steps) < self._part_bytes:
            return 0
        steps = steps[: int(self._part_bytes // step_bytes) + 1]
        sizes = np.full(len(steps) + 1, float(step_bytes))
        for queue in self._queues.values():
            if waiting := queue.waiting():
                sizes += np.bincount(steps.searchsorted(waiting.times), waiting.sizes, len(sizes))
        count = int(sizes[:-1].cumsum().searchsorted(self._part_bytes)) + 1
        return count if count <= len(steps) else 0

    def _take(self, count: int) -> dict[str, Any]:
        steps, self._steps = self._steps[:count], self._steps[count:]
        ends = not len(self._steps)
        columns = {name: queue.take(steps, ends) for name, queue in self._queues.items()}
        return {CLOCK_COLUMN: steps, **columns}
