"""One odd episode stops an import before it writes anything, and can be skipped."""

import json

import h5py
import numpy as np
import pyarrow.parquet as pq
import pytest

import trajstore
from tests.convert.importing import sources

COUNT, STEPS = 9, 4
OBSERVATIONS = {"minari": "observations", "robomimic": "obs/x", "aloha": "observations/qpos"}


def write(folder, form, odd, change):
    """Each episode's actions are its number. `change` edits the arrays of the `odd` one."""
    folder.mkdir()
    for number in range(COUNT):
        arrays = {OBSERVATIONS[form]: np.ones((STEPS + (form == "minari"), 2))}
        arrays["action" if form == "aloha" else "actions"] = np.full((STEPS, 1), number)
        if form == "minari":
            arrays |= dict.fromkeys(["rewards", "terminations", "truncations"], np.ones(STEPS))
        arrays = change(arrays, OBSERVATIONS[form]) if number == odd else arrays
        file, group = {
            "minari": ("main_data.hdf5", f"episode_{number}/"),
            "robomimic": ("demo.hdf5", f"data/demo_{number}/"),
            "aloha": (f"episode_{number}.hdf5", ""),
        }[form]
        with h5py.File(folder / file, "a") as root:
            root.update({group + name: rows for name, rows in arrays.items()})
    if form == "minari":
        (folder / "metadata.json").write_text(json.dumps({"total_episodes": COUNT}))
    return folder


CHANGES = {
    "a row too few": lambda arrays, name: arrays | {name: arrays[name][:-1]},
    "a further column": lambda arrays, name: arrays | {"force": np.ones(STEPS)},
    "a column too few": lambda arrays, name: {k: x for k, x in arrays.items() if k != name},
    "another shape": lambda arrays, name: arrays | {name: arrays[name].repeat(2, axis=1)},
}


def assert_refused_whole_or_skipped(source, dest, odd, **options):
    with pytest.raises(trajstore.Error, match=f"episode {odd}.*missing='skip'"):
        trajstore.import_dataset(source, dest, **options)
    assert not dest.exists()
    return trajstore.import_dataset(source, dest, missing="skip", **options)


@pytest.mark.parametrize("form", OBSERVATIONS)
@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_a_late_odd_episode_of_hdf5(tmp_path, form, change):
    source = write(tmp_path / "source", form, 7, change)
    store = assert_refused_whole_or_skipped(source, tmp_path / "store", 7, format=form)
    assert [x["action"][0, 0] for x in store] == [0, 1, 2, 3, 4, 5, 6, 8]


@pytest.mark.parametrize("form", OBSERVATIONS)
def test_an_episode_without_steps_is_left_out(tmp_path, imported, form):
    source = write(tmp_path / "source", form, 7, lambda x, _: {k: x[k][:0] for k in x})
    assert len(imported(source, format=form)) == COUNT - 1


def test_a_damaged_file_among_robomimics(tmp_path):
    source = write(tmp_path / "source", "robomimic", None, None)
    (source / "later.hdf5").write_bytes((source / "demo.hdf5").read_bytes()[:999])
    store = assert_refused_whole_or_skipped(source, tmp_path / "store", COUNT, format="robomimic")
    assert len(store) == COUNT


@pytest.mark.parametrize("fault", ["column", "video"])
def test_a_late_odd_episode_of_lerobot(tmp_path, fault):
    source = sources.toy_lerobot(tmp_path / "source", "v2.1", [STEPS] * COUNT)
    if fault == "video":
        sources.write_video(next(source.rglob("episode_000007.mp4")), range(STEPS - 1))
    else:
        file = next(source.rglob("episode_000007.parquet"))
        pq.write_table(pq.read_table(file).drop_columns("next.reward"), file)
    store = assert_refused_whole_or_skipped(source, tmp_path / "store", 7)
    assert [x.attrs["episode_index"] for x in store] == [0, 1, 2, 3, 4, 5, 6, 8]
