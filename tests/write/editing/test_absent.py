"""Optional columns and signals keep their absence and their samples through edits and jobs."""

import pickle

import numpy as np
import pytest
import torch

import trajstore
from tests.episodes import assert_same, contents
from trajstore import Episode, SchemaError, Signal

TIMES = np.arange(6) * 10


def wrist(tag):
    return [None if (step + tag) % 3 == 0 else 100 * tag + step + 1 for step in range(6)]


def force(tag):
    times = np.arange(15, 54, 4)
    return Signal(times, 1000 * tag + times)


def recorded(tag):
    columns = {"time": TIMES, "action": TIMES + tag, "wrist": wrist(tag), "force": force(tag)}
    columns["note"] = [None if x is None else str(x) for x in wrist(tag)]
    return Episode(columns, {"time": 60, "wrist": 7 if tag % 2 else None}, {"tag": tag})


@pytest.fixture
def store(path, no_sync):
    store = trajstore.open(path, "a", optional=["wrist", "note", "late"], signals={"force": None})
    store.extend([recorded(tag) for tag in (1, 2, 3)])
    return store


def seen(episode, name):
    pairs = zip(np.asarray(episode[name]).tolist(), episode.present(name), strict=True)
    return [value if is_there else None for value, is_there in pairs]


def assert_recorded(episode):
    tag = episode.attrs["tag"]
    assert seen(episode, "wrist") == wrist(tag)
    assert seen(episode, "note") == recorded(tag)["note"]
    assert_same(vars(episode.signal("force")), vars(force(tag)))
    assert seen(episode, "force") == [None, None, *(1000 * tag + x for x in (19, 27, 39, 47))]
    assert (episode.final["wrist"], episode.final["force"]) == (
        7 if tag % 2 else None,
        1000 * tag + 51,
    )


HANDED_ON = {
    "itself": lambda x: x,
    "unpacked": lambda x: {**x, "more": x["action"] * 2},
    "or": lambda x: x | {"more": x["action"] * 2},
    "slice": lambda x: x[:],
    "anew": lambda x: Episode({**x}, x.final, x.attrs),
    "read": lambda x: Episode(x.read(), x.final, x.attrs),
    "unpacked slice": lambda x: Episode({**x[:]}, x[:].final, x.attrs),
}


@pytest.mark.parametrize("how", HANDED_ON)
def test_map_keeps_absence_and_every_sample(store, tmp_path, how):
    for episode in store.map(HANDED_ON[how], tmp_path / "new"):
        assert_recorded(episode)


@pytest.mark.parametrize("how", ["itself", "slice", "anew", "read", "unpacked slice"])
def test_append_keeps_absence_and_every_sample(store, tmp_path, how):
    for target in (store, trajstore.open(tmp_path / "undeclared", "a")):
        target.append(HANDED_ON[how](store[1]))
        assert_recorded(list(target)[-1])


def test_a_lower_rate_keeps_the_samples_between_its_steps(store, tmp_path):
    new = store.map(lambda x: {name: x[name][1::2] for name in x}, tmp_path / "new")
    assert seen(new[0], "wrist") == wrist(1)[1::2]
    assert seen(new[0], "note") == ["102", "104", None]
    assert_same(vars(new[0].signal("force")), vars(force(1)))


COMPUTED = {
    "arithmetic": lambda x: x * 2,
    "method": lambda x: x.astype("f4"),
    "function": lambda x: np.stack([x, x], axis=1),
    "torch": lambda x: torch.from_numpy(x) * 2,
    "list": lambda x: [int(value) for value in x],
}


@pytest.mark.parametrize("name", ["wrist", "force"])
@pytest.mark.parametrize("how", COMPUTED)
def test_what_is_computed_from_absent_steps_is_refused(store, tmp_path, how, name):
    compute, message = COMPUTED[how], f"computed from '{name}'.*masked array"
    with pytest.raises(SchemaError, match=message):
        store.map(lambda x: {**x, "y": compute(x[name])}, tmp_path / "new")
    with pytest.raises(SchemaError, match=message):
        store.add_columns(lambda x: {"y": compute(x[name])})
    if how not in ("torch", "list"):
        with pytest.raises(SchemaError, match=message):
            trajstore.open(tmp_path / "other", "a").append({"y": compute(store[0][name])})


def test_a_function_says_what_absent_steps_become(store):
    def compute(episode):
        present, doubled = episode.present("wrist"), episode["wrist"] * 2
        masked = np.ma.masked_array(doubled, ~present)
        return {"masked": masked, "filled": np.where(present, doubled, -1), "ma": masked.filled(-1)}

    store.add_columns(compute, optional="masked")
    assert seen(store[0], "masked") == [x and 2 * x for x in wrist(1)]
    assert (
        seen(store[0], "filled") == seen(store[0], "ma") == [2 * x if x else -1 for x in wrist(1)]
    )
    assert not store.schema["filled"].optional


def test_changes_in_place_keep_absence(store):
    episode = store.select("wrist")[0]
    values = episode["wrist"]
    values += 1
    store.set_values({0: Episode({"wrist": values}, {"wrist": None})})
    assert seen(store[0], "wrist") == [x and x + 1 for x in wrist(1)]
    values = store[1]["wrist"]
    values[~store[1].present("wrist")] = -1
    with pytest.raises(SchemaError, match="filled in place"):
        store.set_values({1: Episode({"wrist": values}, {"wrist": None})})
    assert type(pickle.loads(pickle.dumps(values))) is np.ndarray


def test_slices_keep_the_value_held_at_the_cut(store):
    for episode in (store[0], recorded(1)):
        new = store[store.append(episode[3:5])]
        assert seen(new, "wrist") == wrist(1)[3:5]
        assert seen(new, "force") == [1027, 1039]
        assert (new.final["wrist"], new.final["force"]) == (None, 1047)
    assert store[0].present("note").tolist() == recorded(1).present("note").tolist()
    assert not store[0].present("late").any()
    assert "force: int64 signal" in repr(store[0])


@pytest.mark.parametrize("workers", [1, 2])
def test_map_gains_columns_late_and_carries_declarations(store, tmp_path, workers):
    def late(episode):
        is_last = episode.attrs["tag"] == 3
        return episode | ({"extra": wrist(0), "sound": force(0)} if is_last else {})

    options = {"optional": "extra", "signals": {"sound": 1}, "workers": workers}
    new = store.map(late, tmp_path / "new", **options)
    assert [seen(x, "extra") for x in new] == [[None] * 6, [None] * 6, wrist(0)]
    assert [len(x.signal("sound").times) for x in new] == [0, 0, 10]
    new.select("time", "action").copy(tmp_path / "copy")
    copy = trajstore.open(tmp_path / "copy", "a")
    copy.append({"time": [1], "action": [1], "late": [5]}, {"time": 2})
    assert seen(copy[3], "late") == [5]


def test_merge_takes_unlike_sources_when_told(store, tmp_path):
    other = trajstore.open(tmp_path / "other", "a")
    tasks = {"task": ["a"] * 6, "task_index": [0] * 6}
    other.append(
        {"time": TIMES, "action": TIMES, "wrist": TIMES, **tasks}, {"time": 60, "wrist": 1}
    )
    third = other.map(lambda x: x | {"task": ["b"] * 6}, tmp_path / "third")
    with pytest.raises(SchemaError, match=r"'task', 'task_index'.*optional="):
        trajstore.merge([store, other], tmp_path / "new")
    sources = [other, store, third]
    new = trajstore.merge(sources, tmp_path / "new", optional=["task", "task_index"])
    assert [seen(x, "task_index")[0] for x in new] == [0, None, None, None, 1]
    assert (seen(new[0], "wrist"), seen(new[0], "force")) == (TIMES.tolist(), [None] * 6)
    assert_recorded(new[2])
    new = trajstore.open(tmp_path / "new", "a")
    new.set_values({1: Episode({"task": ["b", None, "c", "a", None, None]})})
    assert seen(new[1], "task_index") == [1, None, 2, 0, None, None]


def test_signals_are_added_and_set_beside_trimmed_and_deleted_episodes(store):
    """Each episode's first step holds a sample of the same time, and of another value."""
    store.append(recorded(4))
    store.compact()
    store.delete(0)
    store.trim({1: (3, 6), 2: (2, 5), 3: (1, 6)})

    def held(episode):
        return {"held": Signal([0], [episode.attrs["tag"]]) if episode.id != 3 else None}

    store.add_columns(held, signals={"held": None})
    assert list(store.schema)[-1] == "held"
    store.set_values({3: {"held": Signal([0, 55], [8, 9]), "note": None, "wrist": 5}})
    store.set_values({1: {"note": Episode({"note": ["a", None, "b"]})["note"], "force": None}})
    for _ in range(2):
        assert [seen(x, "held") for x in store] == [[2] * 3, [3] * 3, [8] * 5]
        assert [x.final["held"] for x in store] == [2, 3, 9]
        assert [seen(x, "note") for x in store][::2] == [["a", None, "b"], [None] * 5]
        assert [seen(x, "force")[-1] for x in store] == [None, 3039, 4047]
        assert seen(store[3], "wrist") == [5] * 5
        assert store.verify() == []
        store.compact()


def test_add_columns_may_give_nothing_for_the_first_episodes(store, tmp_path):
    plain = store.select("action").copy(tmp_path / "plain")
    for target in (store, trajstore.open(plain.path, "a")):
        target.add_columns(lambda x: {"y": wrist(0)} if x.id == 2 else {}, optional="y")
        assert [seen(x, "y") for x in target] == [[None] * 6, [None] * 6, wrist(0)]
    with pytest.raises(SchemaError, match="no value for any episode"):
        store.add_columns(lambda x: {"z": None}, optional="z")
    with pytest.raises(SchemaError, match="has 6 steps, but the function gave 2 rows"):
        store.add_columns(lambda x: {"z": [1, 2]})


def test_the_clock_of_signals_stays(store, path):
    before = contents(path / "segments")
    for edit in (
        lambda: store.drop_columns("time"),
        lambda: store.rename_columns({"time": "t"}),
        lambda: store.rename_columns({"time": "action", "action": "time"}),
        lambda: store.set_values({0: {"time": 0}}),
        lambda: store.add_columns(lambda x: Episode({"time": TIMES + 1}), replace=True),
    ):
        with pytest.raises(SchemaError, match=r"'time' cannot be .* signals 'force'"):
            edit()
    assert contents(path / "segments") == before
    store.drop_columns("time", "force")


def test_declarations_follow_renames_drops_and_restores(path):
    store = trajstore.open(path, "a", optional=["cams", "x"], signals={"imu": None})
    store.append({"time": [0], "cams/a": [1], "imu/a": Signal([0], [1]), "x": [1]})
    store.tag("before")
    store.rename_columns({"cams": "views", "imu": "sensors"})
    store.drop_columns("x")
    store.append({"time": [0], "views/b": [2], "sensors/b": Signal([0], [2])})
    assert [x.present("views").tolist() for x in store] == [[False], [False]]
    for name in ("cams/b", "x"):
        with pytest.raises(SchemaError, match="unexpected"):
            store.append({"time": [0], name: [2]})
    store.restore("before")
    store.append({"time": [0], "cams/b": [2]})
    store.append({"time": [0]})
    store.drop_columns("imu")
    trajstore.open(path, "a", optional="time")
    actions = [action.split()[0] for action in store.history().action]
    assert actions[-6:] == ["append", "restore", "append", "append", "drop_columns", "set"]


def test_snapshots_outlast_a_column_becoming_optional_and_required_again(path, tmp_path):
    store = trajstore.open(path, "a")
    store.append({"n": [1, 2], "x": [3, 4]})
    store.tag("required")
    required = store.drop()
    trajstore.open(path, "a", optional="x")
    optional = store.refresh().drop()
    assert seen(required.copy(tmp_path / "required")[0], "x") == [3, 4]
    store.restore("required")
    assert seen(optional.copy(tmp_path / "optional")[0], "x") == seen(optional[0], "x") == [3, 4]


def test_a_signal_can_become_a_value_a_step_or_follow_a_new_clock(store, tmp_path):
    def shifted(episode):
        force = episode.signal("force")
        return episode | {"time": TIMES + 5, "force": Signal(force.times + 5, force.values)}

    def by_step(episode):
        return episode | {"force": seen(episode, "force")}

    new = store.map(shifted, tmp_path / "shifted")
    flat = store.map(by_step, tmp_path / "flat", optional="force")
    store.add_columns(
        lambda x: Episode({"force": seen(x, "force")}), replace=True, optional="force"
    )
    assert seen(new[0], "force") == seen(flat[0], "force") == seen(store[0], "force")
    assert [str(x.schema["force"]) for x in (flat, store)] == ["optional int64"] * 2


def test_a_change_to_a_slice_in_place_is_stored(store):
    episode = store.select("action", "note")[0][:3]
    episode["note"][0] = "changed"
    assert seen(episode[:2], "note") == ["changed", "102"]


def test_a_first_final_value_may_be_absent(path):
    store = trajstore.open(path, "a", optional="x")
    store.extend([Episode({"x": [1]}, {"x": None}), Episode({"x": [1]}, {"x": 2})])
    assert [episode.final["x"] for episode in store] == [None, 2]


def camera_store(path, encoding, is_signal):
    frames = np.random.default_rng(0).integers(256, size=(20, 32, 32, 3), dtype=np.uint8)
    times = np.arange(40)
    declared = {"signals": {"camera": None}} if is_signal else {"optional": "camera"}
    store = trajstore.open(path, "a", encodings={"camera": encoding}, **declared)
    listed = [frames[step // 2] if step % 2 else None for step in times]
    camera = Signal(times[1::2], frames) if is_signal else listed
    store.append({"time": times, "camera": camera}, {"time": 40})
    return store


@pytest.mark.parametrize("is_signal", [False, True])
@pytest.mark.parametrize("encoding", [trajstore.Jpeg(), trajstore.Video()])
def test_cameras_are_handed_on_resized_and_encoded(path, tmp_path, encoding, is_signal):
    store = camera_store(path, encoding, is_signal)
    views = {"same": store, "small": store.resized({"camera": (8, 16)}), "files": store.encoded()}
    for name, view in views.items():
        new = view.map(lambda x: {**x}, tmp_path / name)
        assert new[0].present("camera").tolist() == store[0].present("camera").tolist()
        assert_same(
            new[0]["camera"], view[0]["camera"][:] if name != "files" else list(view[0]["camera"])
        )
        if is_signal:
            assert_same(vars(new[0].signal("camera")), vars(view[0].signal("camera")))
    sizes = [sum(map(len, contents(x / "segments").values())) for x in (path, tmp_path / "same")]
    assert sizes[1] < 1.05 * sizes[0]


@pytest.mark.parametrize("is_signal", [False, True])
@pytest.mark.parametrize("how", ["compact", "copy", "slice"])
def test_trimmed_video_leaves_the_files(path, tmp_path, is_signal, how):
    def packets(store):
        cells = store[store.episode_ids[0]]._original_columns(["camera"])["camera"].rows
        return cells["read_from"][cells["present"]][0].values

    def on_disk(folder):
        return b"".join(contents(folder / "segments").values())

    store = camera_store(path, trajstore.Video(), is_signal)
    keyframe = bytes(packets(store)[0].group.packets[0])[-64:]
    assert keyframe in on_disk(path)
    expected = np.array(store[0]["camera"][6:])
    if how == "slice":
        store.append(store[0][6:])
        store.delete(0)
    else:
        store.trim({0: (6, None)})
    if how == "copy":
        store, path = store.copy(tmp_path / "copy"), tmp_path / "copy"
    else:
        store.compact()
        store.vacuum()
        commits = len(store.history())
        store.compact()
        assert len(store.history()) == commits
    assert keyframe not in on_disk(path)
    assert_same(next(iter(store))["camera"], expected)
    assert store.verify() == []
