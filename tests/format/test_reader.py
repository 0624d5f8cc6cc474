"""The reader's caches, and descriptions that a later release has added to."""

import gc
import json
import sys
import tracemalloc

import numpy as np
import pytest
from google_crc32c import value as crc32c

from trajstore._columns.schema import Column
from trajstore._format import manifest, segment
from trajstore._format.fetching import Cache
from trajstore._format.segment import SegmentReader


def reader_of(store, table_bytes):
    """A reader, and a function that reads a whole segment's column through it."""
    source, state = store._selection.source, store._selection.state
    reader = SegmentReader(source.storage, lambda codec: False, table_bytes)

    def read(name, segment_id):
        rows, column = np.arange(state.segments[segment_id].rows), state.schema[name]
        out = np.empty(len(rows), column._array_dtype)
        addresses = [(np.array([[segment_id]]), rows[None])]
        reader.read({name: column}, state.segments, addresses, [{name: out}], 1)
        return out.tolist()

    return reader, read, list(state.segments)


def test_only_the_segments_that_are_kept_stay_cached(store, ranges_read):
    for word in ("old", "new"):
        store.append({"word": [word], "n": [len(word)]})
    reader, read, ids = reader_of(store, 1 << 20)
    assert [(read("word", id), read("n", id)) for id in ids] == [(["old"], [3]), (["new"], [3])]
    reader.keep_only({ids[1]})
    ranges_read.clear()
    assert (read("word", ids[1]), len(ranges_read)) == (["new"], 0)
    assert (read("word", ids[0]), len(ranges_read)) == (["old"], 2)  # Its manifest and its block.


@pytest.mark.parametrize("suffix", ["", "x" * 100 + "🤖"])
def test_cached_blocks_take_no_more_memory_than_their_budget(store, suffix):
    store.append({"word": [f"{number}{suffix}" for number in range(40_000)]})
    _, read, [segment_id] = reader_of(store, 1 << 20)
    tracemalloc.start()
    read("word", segment_id)
    gc.collect()
    held, _ = tracemalloc.get_traced_memory()[0], tracemalloc.stop()
    assert 1 << 17 < held < 1 << 20


def test_a_cache_works_after_an_interrupt_at_any_line():
    def interrupted_at(line, cache):
        lines = iter(range(line))

        def trace(frame, event, _):
            is_cachetools = "cachetools" in frame.f_code.co_filename
            if event == "line" and is_cachetools and next(lines, None) is None:
                raise KeyboardInterrupt
            return trace

        before = sys.gettrace()
        sys.settrace(trace)
        try:
            cache.put((9,), "nine", 2)
            cache.get([(9,)])
            cache.keep_only({9})
        except KeyboardInterrupt:
            return True
        finally:
            sys.settrace(before)
        return False

    line, is_interrupted = 0, True
    while is_interrupted:
        cache = Cache(3)
        for key in range(3):
            cache.put((key,), key, 1)
        is_interrupted = interrupted_at(line, cache)
        for key in range(10, 15):
            cache.put((key,), key, 1)
        assert cache.get((key,) for key in range(15)) == [None] * 12 + [12, 13, 14]
        line += 1
    assert line > 20


def test_unknown_fields_are_no_damage():
    built, data = segment.build(
        {"x": Column("tensor", "int64")}, {}, {"x": [np.arange(3)]}, {}, np.array([3])
    )
    _, offset, size = built.manifest_range
    known = data[offset : offset + size]
    tree = json.loads(known)
    entry = tree["attributes"]["trajstore"]["columns"]["x"]
    entry["steps"]["colour"] = entry["other role"] = "blue"
    later = json.dumps(tree).encode()
    record = built.record() | {"manifest_crc32c": crc32c(later), "age": [1]}
    assert segment.Segment.from_record(record).record() == record
    assert manifest.parse(segment.Segment.from_record(record), built.id, later) == manifest.parse(
        built, built.id, known
    )
