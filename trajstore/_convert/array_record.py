"""ArrayRecord files, which TFDS writes in place of TFRecord for random access."""

import shutil
import tempfile
from contextlib import ExitStack

from trajstore._storage.location import Location
from trajstore.errors import needs_extra

_ONE_AT_A_TIME = "readahead_buffer_size:0,max_parallelism:0"  # No threads, so a fork is safe.


class Shard:
    """An open file of records. The library takes only paths, so a remote file is copied first."""

    def __init__(self, place: Location) -> None:
        with needs_extra("arrayrecord"):
            from array_record.python.array_record_module import ArrayRecordReader
        with ExitStack() as stack, place.open() as file:
            path = place.path
            if not place.is_local:
                copy = stack.enter_context(tempfile.NamedTemporaryFile(prefix="trajstore-"))
                shutil.copyfileobj(file, copy, 8 << 20)
                copy.flush()
                path = copy.name
            self._reader = ArrayRecordReader(path, _ONE_AT_A_TIME)
            if not self._reader.ok():
                self._reader.close()  # It raises the cause.
                raise ValueError("it has no index of records")
            self._closing = stack.pop_all()

    def close(self) -> None:
        self._closing.close()
        del self._reader  # Its own `close` would raise an error that was reported already.

    def count(self) -> int:
        return int(self._reader.num_records())

    def record(self, number: int) -> bytes:
        if number >= self.count():
            raise ValueError(f"it ends before record {number}")
        return bytes(self._reader.read([number])[0])
