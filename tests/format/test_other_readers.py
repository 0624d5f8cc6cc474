"""Stock libraries read a segment, and the schemas describe what is written."""

import json
import zipfile
from pathlib import Path

import jsonschema
import numcodecs
import numpy as np
import pyarrow as pa
import pytest
import tensorstore
import torch
import zarr

import trajstore
from tests.columns.test_values import NUMPY_DTYPES, random_bits
from tests.episodes import assert_same, columns, episode, segment_files

SCHEMAS = Path(__file__).parents[2] / "schemas"


def group_of(file):
    return zarr.open_group(zarr.storage.ZipStore(file, mode="r"), mode="r")


def through_tensorstore(file, name):
    kvstore = {"driver": "zip", "base": f"file://{file}", "path": f"{name}/"}
    return tensorstore.open({"driver": "zarr3", "kvstore": kvstore}).result().read().result()


def test_zarr_lists_and_reads_a_segment_without_a_warning(store, path):
    store.extend([episode(0, 150), episode(1, 7)])
    [file] = segment_files(path)
    group = group_of(file)
    arrays = {name for name, node in group.members(max_depth=None) if isinstance(node, zarr.Array)}
    assert arrays == {*store.schema, "_final/obs/state", "_final/obs/image"}
    assert_same(group["obs/image"][150:], columns(1, range(7))["obs"]["image"])
    assert_same(group["_final/obs/state"][1], store[1].final["obs"]["state"])
    with zipfile.ZipFile(file) as archive:
        table = pa.ipc.open_file(archive.read("note/values.arrow")).read_all()
    assert table["value"].to_pylist() == store[0]["note"] + store[1]["note"]


def test_zarr_and_tensorstore_read_every_dtype(store, path):
    steps = {dtype: random_bits(dtype, (500, 5)) for dtype in NUMPY_DTYPES}
    steps |= {"zeros": np.zeros((500, 40, 40), "u1"), "nothing": np.zeros((500, 0, 2))}
    store.append(steps | {"bits": torch.ones(500, dtype=torch.bfloat16)})
    [file] = segment_files(path)
    for name, rows in (steps | {"bits": np.full(500, 0x3F80, "u2")}).items():
        assert_same(group_of(file)[name][:], rows)
        assert_same(through_tensorstore(file, name), rows)


@pytest.mark.filterwarnings("ignore:Numcodecs codecs are not in the Zarr")
@pytest.mark.parametrize(
    "codec",
    [
        numcodecs.Blosc("lz4"),
        numcodecs.GZip(),
        numcodecs.LZ4(),
        numcodecs.Shuffle(4),
        numcodecs.Quantize(1, "f4"),
        numcodecs.BitRound(5),
    ],
    ids=str,
)
def test_zarr_agrees_on_other_codecs(path, codec):
    store = trajstore.open(path, "x", encodings={"x": codec})
    rows = np.linspace(1, 2, 9000, dtype="f4").reshape(-1, 3)
    ours = store[store.append({"x": rows})]["x"]
    np.testing.assert_allclose(ours, rows, atol=0.05)
    assert_same(group_of(segment_files(path)[0])["x"][:], ours)
    if codec.codec_id in ("blosc", "gzip"):
        assert_same(through_tensorstore(segment_files(path)[0], "x"), ours)


def test_names_that_would_break_zarr_are_escaped(store, path):
    escapes = {"..": "%2E.", "a/.": "a/%2E", "zarr.json": "%7Aarr.json", "b\\%": "b%5C%25"}
    escapes |= {"a/zarr.json/c": "a/%7Aarr.json/c", "x.y é": "x.y é", "nul\0": "nul%00"}
    store.append({name: [number] for number, name in enumerate(escapes)})
    group = group_of(segment_files(path)[0])
    for number, (name, escaped) in enumerate(escapes.items()):
        assert store[0][name][0] == group[escaped][0] == number


def validate(store_path):
    """Check every log file and manifest of a store against `schemas/`."""
    names = ("entry-header", "manifest", "pieces")
    header, manifest, pieces = (json.loads((SCHEMAS / f"{n}.json").read_text()) for n in names)
    for file in (store_path / "log").glob("*.arrow"):
        schema = pa.ipc.open_file(file).read_all().schema
        jsonschema.validate(json.loads(schema.metadata[b"trajstore"]), header)
        assert [(field.name, str(field.type), field.nullable) for field in schema] == [
            (field["name"], field["type"], field["nullable"]) for field in pieces["fields"]
        ]
    for file in segment_files(store_path):
        jsonschema.validate(group_of(file).attrs["trajstore"], manifest)


def test_a_store_follows_the_schemas(path):
    store = trajstore.open(path, "x", encodings={"action": numcodecs.Blosc(), "reward": None})
    store.extend([episode(0, 3), episode(1, 4, complete=False)])
    store._source.log.write_checkpoint(store._source.log.state)
    validate(path)
