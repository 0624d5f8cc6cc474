"""Damage under right checksums, and failures that are not damage."""

import copy
import json
import tracemalloc
from contextlib import contextmanager
from functools import reduce
from operator import getitem
from unittest import mock

import av
import imagecodecs
import numcodecs
import numpy as np
import pyarrow as pa
import pytest
import zstandard
from google_crc32c import value as crc32c

import trajstore
from tests.columns.frames import scene
from tests.episodes import segment_files
from tests.format.test_log import rewrite
from trajstore._app.cli import main
from trajstore._columns import kinds, stills, video
from trajstore._write import packing

FRAMES = scene(13, 32, 48)
ENCODINGS = {
    "video": trajstore.Video(),
    "jpeg": trajstore.Jpeg(),
    "png": trajstore.Png(),
    "json": "json",
    "list": "list",
    "object": "object",
}
VALUES = {"json": [{"a": 1}] * 13, "list": [[1.0, 2.0]] * 13, "object": [{1}] * 13}


def garbled_file(encode):
    """Keeps a file's header and its end, and spoils what lies between."""

    def garbled(*arguments, **options):
        file = bytearray(encode(*arguments, **options))
        at = file.index(b"IDAT") + 4 if file[1:4] == b"PNG" else file.index(b"\xff\xc4") + 5
        file[at : at + 16] = b"\xfe" * 16
        return bytes(file)

    return garbled


def garbled_packets(stream, packets, frames_of=video.frames_of):
    frames = frames_of(stream, packets)
    last = frames[-1].group.packets
    last[-1] = last[-1][:4] + bytes(len(last[-1]) - 4)
    return frames


FAULTS = {
    "video": (video, "frames_of", garbled_packets),
    "jpeg": (imagecodecs, "jpeg8_encode", garbled_file(imagecodecs.jpeg8_encode)),
    "png": (imagecodecs, "png_encode", garbled_file(imagecodecs.png_encode)),
    "json": (kinds.Json, "encode", lambda *_: "{"),
    "list": (kinds.List, "encode", lambda *_: b"odd"),
    "object": (kinds.Object, "encode", lambda *_: b"\x80\x05K"),
}


def faulty(kind):
    """While this is open, values of that kind are written malformed, under right checksums."""
    return mock.patch.object(*FAULTS[kind])


def opened(path, kind):
    return trajstore.open(path, "a", encodings={"x": ENCODINGS[kind]}, trusted=True)


def episode(kind):
    values = VALUES.get(kind, FRAMES)
    return trajstore.Episode({"x": values[:-1], "n": np.arange(12)}, {"x": values[-1]})


def with_bad_second_episode(path, kind):
    """Three episodes in one file."""
    store = opened(path, kind)
    store.append(episode(kind))
    with faulty(kind):
        store.append(episode(kind))
    store.append(episode(kind))
    store.compact()
    return store


def read_whole(view):
    return [(stored.read(), dict(stored.final), stored.attrs) for stored in view]


def affected(store):
    return [problem.episodes for problem in store.verify()]


@pytest.mark.parametrize("kind", FAULTS)
def test_a_value_that_does_not_decode_is_found_and_the_rest_can_be_saved(path, tmp_path, kind):
    store = with_bad_second_episode(path, kind)
    for reading in (
        lambda: store[1]["x"],
        lambda: store[1].final["x"],
        lambda: store.to_pandas("x"),
    ):
        with pytest.raises(trajstore.CorruptionError):
            reading()
    [problem] = trajstore.open(path).verify()
    assert (path / problem.file, problem.episodes) == (*segment_files(path), (1,))
    assert main(["copy", str(path), str(tmp_path / "saved"), "--skip-damaged"]) == 0
    assert len(read_whole(trajstore.open(tmp_path / "saved", trusted=True))) == 2


def test_damage_in_a_column_that_is_not_copied_costs_no_episode(path, tmp_path):
    with_bad_second_episode(path, "json")
    assert main(["copy", str(path), str(tmp_path / "n"), "--skip-damaged", "--columns", "n"]) == 0
    assert len(read_whole(trajstore.open(tmp_path / "n"))) == 3


def test_a_malformed_list_does_not_shift_the_others_in_a_table(path):
    with pytest.raises(trajstore.CorruptionError, match="'x'"):
        with_bad_second_episode(path, "list").to_arrow().read_all()


def test_a_final_value_alone_is_found(path):
    store, file = opened(path, "png"), FAULTS["png"][2](FRAMES[0])
    store.append({"x": FRAMES}, {"x": file})
    assert (len(store[0]["x"]), affected(store)) == (13, [(0,)])


@pytest.mark.parametrize("kind", ["png", "jpeg"])
def test_a_file_with_any_wrong_byte_reads_or_is_damaged(path, no_sync, kind):
    store = opened(path, kind)
    store.append({"x": FRAMES[:1, :8, :8]})
    [file] = store.encoded()[0]["x"]
    with mock.patch.object(stills, "check_file"):  # As a stranger's writer might.
        store.extend({"x": [file[:at] + b"\0" + file[at + 1 :]]} for at in range(8, len(file) - 12))
    [problem] = store.verify()
    for view in (store, store.resized({"x": (4, 4)})):
        for stored in view:
            try:
                stored.read()
            except trajstore.CorruptionError:
                assert stored.id in problem.episodes


def test_a_file_that_cannot_be_converted_is_refused(path):
    with pytest.raises(trajstore.SchemaError, match="cannot be decoded"):
        opened(path, "video").append({"x": [FAULTS["png"][2](FRAMES[0])]})


@pytest.mark.parametrize("kind", ["video", "json"])
def test_an_added_column_is_decoded_too(store, kind):
    store.append({"n": np.arange(13)})
    with faulty(kind):
        store.add_columns(lambda _: {"x": VALUES.get(kind, FRAMES)}, {"x": ENCODINGS[kind]})
    assert affected(store) == [(0,)]


@pytest.mark.parametrize("edit", [lambda x: x.delete(1), lambda x: x.drop_columns("x")])
def test_what_only_a_tag_needs_of_a_shared_file_is_decoded_too(path, edit):
    store = with_bad_second_episode(path, "json")
    store.tag("old")
    with mock.patch("trajstore._write.compaction.segments_due", return_value=[]):
        edit(store)
    [problem] = store.verify()
    assert (problem.episodes, "tag 'old' needs it, for its episode 1" in str(problem)) == (
        (),
        True,
    )
    assert affected(trajstore.open(path, at="old")) == [(1,)]


@pytest.mark.parametrize("text", ["{", "[1]"])
def test_malformed_attributes_are_found(store, path, tmp_path, text):
    store.append({"n": [0]}, attrs={"a": 1})
    with mock.patch.object(packing, "attrs_text", return_value=text):
        store.append({"n": [1]})
    assert affected(store) == [(1,)]
    assert main(["copy", str(path), str(tmp_path / "saved"), "--skip-damaged"]) == 0
    assert trajstore.open(tmp_path / "saved").episodes().a.tolist() == [1]
    store.tag("old")
    store.delete(1)
    store.vacuum()
    assert ["tag 'old'" in problem.message for problem in store.verify()] == [True]


@pytest.mark.parametrize("kind", ["video", "png"])
def test_frames_are_checked_without_being_kept(path, kind):
    store = opened(path, kind)
    store.append({"x": np.broadcast_to(np.uint8(9), (200, 240, 320, 3))})  # 46 MB
    tracemalloc.start()
    try:
        assert store.verify() == []
        assert tracemalloc.get_traced_memory()[1] < 8e6
    finally:
        tracemalloc.stop()


# Failures that are not damage.

LIBRARY_CALLS = {
    "video": (trajstore.Video(), av, "Packet"),
    "jpeg": (trajstore.Jpeg(), imagecodecs, "jpeg8_decode"),
    "png": (trajstore.Png(), imagecodecs, "png_decode"),
    "video's table": (trajstore.Video(), zstandard, "decompress"),
    "table": (None, pa.ipc, "read_record_batch"),
    "log": (None, pa.ipc, "open_file"),
}


@pytest.mark.parametrize("error", [TypeError, AttributeError, ImportError, MemoryError, ValueError])
@pytest.mark.parametrize("call", LIBRARY_CALLS)
def test_a_failing_library_does_not_make_a_store_damaged(path, tmp_path, capsys, call, error):
    encoding, library, function = LIBRARY_CALLS[call]
    trajstore.open(path, "x", encodings={"x": encoding}).append({"x": FRAMES, "note": ["a"] * 13})
    with mock.patch.object(library, function, side_effect=error("from the library")):
        for use in (read_whole, trajstore.Store.verify):
            with pytest.raises(error, match="from the library") as raised:
                use(trajstore.open(path))
            assert type(raised.value) is error
        for command in (["verify", path], ["copy", path, tmp_path / "saved", "--skip-damaged"]):
            assert main(list(map(str, command))) == 3
    assert "damaged" not in capsys.readouterr().err


def test_a_failing_codec_does_not_make_a_compaction_call_a_file_damaged(path):
    store = trajstore.open(path, "x", encodings={"x": numcodecs.LZ4()})
    store.append({"x": [1]})
    store.append({"x": [2]})
    with (
        mock.patch.object(numcodecs.LZ4, "decode", side_effect=TypeError),
        pytest.raises(TypeError),
    ):
        store.compact()


def test_a_decoder_that_is_absent_or_out_of_memory_is_no_damage(path, monkeypatch):
    store = opened(path, "video")
    store.append({"x": FRAMES})
    failure = av.error.MemoryError(12, "Cannot allocate memory")
    with mock.patch.object(av, "Packet", side_effect=failure), pytest.raises(MemoryError):
        store.verify()
    monkeypatch.setattr(video, "_idle", [])
    monkeypatch.setattr(av, "codecs_available", set())
    with pytest.raises(trajstore.UnsupportedError, match="lacks the decoder h264"):
        store.verify()


# Files of strangers.


def variants(tree):
    """`tree` with each value in turn removed, or replaced by one of another type or size."""
    paths, absent = [()], object()
    for path in paths:
        node = reduce(getitem, path, tree)
        keys = node if isinstance(node, dict) else range(len(node)) if type(node) is list else ()
        paths += [(*path, key) for key in keys]
    for *parents, key in paths[1:]:
        for value in (absent, None, "x", 3, 2**70, [[]]):
            changed = copy.deepcopy(tree)
            parent = reduce(getitem, parents, changed)
            if value is absent:
                del parent[key]
            else:
                parent[key] = value
            yield (*parents, key, value), changed


@contextmanager
def restored(*files):
    before = [file.read_bytes() for file in files]
    yield
    for file, data in zip(files, before, strict=True):
        file.write_bytes(data)


def assert_verify_agrees_with_reads(path, change):
    """Only trajstore's errors come out, and a store that is called sound reads whole."""
    try:
        try:
            store = trajstore.open(path)
            is_sound = not store.verify()
        except (trajstore.CorruptionError, trajstore.UnsupportedError, trajstore.NotAllowedError):
            return
        if is_sound:
            read_whole(store)
    except Exception as error:
        error.add_note(f"after the change {change}")
        raise


@pytest.fixture
def varied(path):
    """The log entry and the segment of a store with columns of many kinds."""
    encodings = {"v": trajstore.Video(), "p": trajstore.Png(), "z": numcodecs.Zlib(), "l": "list"}
    steps = {"v": FRAMES[:2], "p": FRAMES[:2], "z": [1, 2], "l": [[1], [2]], "t": ["a", "b"]}
    trajstore.open(path, "x", encodings=encodings).append(steps, {"z": 3}, {"seed": 1})
    return max((path / "log").glob("*.arrow")), *segment_files(path)


def test_any_wrong_value_in_a_header_is_damage_or_harmless(path, varied):
    entry, _ = varied
    header = json.loads(pa.ipc.open_file(entry.read_bytes()).schema.metadata[b"trajstore"])
    for change, changed in variants(header):
        with restored(entry):
            rewrite(entry, lambda old, new=changed: (old.clear(), old.update(new)))
            assert_verify_agrees_with_reads(path, change)


def test_any_wrong_value_in_a_manifest_is_damage_or_harmless(path, varied):
    entry, file = varied
    [segment] = trajstore.open(path)._selection.state.segments.values()
    old = file.read_bytes()
    manifest = json.loads(old[segment.manifest_offset :][: segment.manifest_size])
    for change, changed in variants(manifest):
        text = json.dumps(changed).encode()
        record = {"size": len(old + text), "crc32c": crc32c(old + text)}
        record |= {"manifest_offset": len(old), "manifest_size": len(text)}
        record |= {"manifest_crc32c": crc32c(text)}
        with restored(entry, file):
            file.write_bytes(old + text)
            rewrite(entry, lambda header, new=record: header["segments"][0].update(new))
            assert_verify_agrees_with_reads(path, change)
