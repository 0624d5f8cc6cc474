"""Links as LeRobot reads them and trains on them. `make test-lerobot` runs these."""

import os
import pickle
import re
import shutil
import subprocess
import sys

import numpy as np
import pytest
import torch

import trajstore
from tests.convert.exporting.robots import CAMERA, KEY, edited, frames, robot, steps
from tests.rig import STEPS, filled, make_rig

pytest.importorskip("lerobot.datasets.storage")

from lerobot.datasets.lerobot_dataset import LeRobotDataset
from torchvision.transforms import v2

from trajstore.lerobot import link

pytestmark = pytest.mark.usefixtures("lerobot")

RESIZED = 30, 40
WINDOWS = {
    KEY: [-2 / 30, 0],
    "observation.state": [0],
    "action": [step / 30 for step in range(-1, 6)],
    "frame_index": [0, 1 / 30],
}
READINGS = [
    {},
    {"delta_timestamps": WINDOWS, "return_uint8": True},
    {"delta_timestamps": {KEY: [1 / 30]}, "episodes": [2, 0]},
    {"delta_timestamps": WINDOWS, "episodes": [1], "image_transforms": v2.ColorJitter(0.5, 0.5)},
    {"image_transforms": v2.RandomCrop(20), "return_uint8": True, "depth_output_unit": "m"},
]


def dataset(root, **keywords):
    return LeRobotDataset("test/data", root=root, **keywords)


def assert_same_items(ours, theirs):
    for own, other in zip(ours, theirs, strict=True):
        assert own.keys() == other.keys()
        for key, value in other.items():
            if key == KEY and own[key].shape[-2:] == RESIZED and own[key].dtype == torch.uint8:
                assert torch.equal(
                    own[key] / 255, value / 255 if value.dtype == torch.uint8 else value
                )
            elif torch.is_tensor(value):
                torch.testing.assert_close(own[key], value, rtol=0, atol=0, msg=key)
            else:
                assert own[key] == value, key


def items(data):
    torch.manual_seed(0)
    return data.__getitems__(list(range(len(data))))


def test_gaps_are_filled_as_in_an_export(tmp_path):
    from lerobot.datasets.dataset_tools import split_dataset

    view, rules = make_rig(tmp_path / "store").drop("points", "skin"), ["previous", "next", "zeros"]
    link(view, tmp_path / "link", fill=rules)
    view.to_lerobot(tmp_path / "export", fill=rules)
    for reading in ({}, {"delta_timestamps": {key: [-0.2, 0] for key in ("slow", "grip", "even")}}):
        ours, theirs = (dataset(tmp_path / name, **reading) for name in ("link", "export"))
        assert_same_items(items(pickle.loads(pickle.dumps(ours))), items(theirs))
    read = items(dataset(tmp_path / "link"))
    for name in ("slow", "fast", "wrist", "even"):
        pixels = torch.stack([255 * item[name] for item in read]).round().movedim(1, -1)
        assert np.array_equal(pixels, filled(view, name, rules))

    parts = split_dataset(dataset(tmp_path / "export"), {"a": [0], "b": [1, 2]}, tmp_path / "parts")
    assert len(parts["a"]) == STEPS
    assert np.isfinite(parts["a"].meta.stats["grip"]["mean"]).all()
    assert np.allclose(parts["b"].meta.stats["grip"]["mean"], view.stats("grip")["grip"]["mean"])


def assert_like_export(view, folder, readings=READINGS, **keywords):
    link(view, folder / "link")
    view.to_lerobot(folder / "export")
    for reading in readings:
        ours, theirs = (
            dataset(folder / "link", **reading, **keywords),
            dataset(folder / "export", **reading),
        )
        assert (len(ours), ours.num_episodes) == (len(theirs), theirs.num_episodes)
        assert ours.absolute_to_relative_idx == theirs.absolute_to_relative_idx
        assert_same_items(items(ours), items(theirs))


def with_odd_columns(path):
    store = edited(path)
    odd = {"flag": "?", "half": "f2", "small": "u1", "wide": "f8", "count": "u2"}
    store.add_columns(lambda e: {x: np.arange(e.length).astype(dtype) for x, dtype in odd.items()})
    store.add_columns(lambda e: {"note": [f"é{x}" for x in e["reward"]], "one": e["action"][:, :1]})
    return store


def with_tasks_as_attributes(path):
    store = robot(path, trajstore.Jpeg())
    store.set_attrs({0: {"task": "fold"}, 1: {"task": "wipe"}, 2: {"task": "fold"}})
    return store.drop("task")


def with_depth_codes(path):
    store = robot(
        path, trajstore.Png(), camera=lambda *x: frames(*x)[..., :1].astype(np.uint16) * 16
    )
    scale = {"depth_min": 0.01, "depth_max": 10.0, "shift": 3.5, "use_log": True}
    store.set_metadata({"depth": {CAMERA: scale}})
    return store


def with_annotations(path):
    store = robot(path)
    plan = {"role": "assistant", "content": "reach", "style": "subtask", "timestamp": 5 / 30}
    call = {"role": "assistant", "tool_calls": [{"function": {"name": "say"}}]}
    store.add_columns(
        lambda episode: {
            "language_persistent": [[plan]] * episode.length,
            "language_events": [[call] * (step % 2) for step in range(episode.length)],
        },
        encodings={"language_persistent": "json", "language_events": "json"},
    )
    store.trim({0: (3, None)})
    return store


VIEWS = {
    "depth codes": with_depth_codes,
    "annotations": with_annotations,
    "trimmed video": with_odd_columns,
    "filtered and resized": lambda path: (
        edited(path).filter(ids=[0, 1, 3]).resized({CAMERA: RESIZED})
    ),
    "tensors": robot,
    "attributes": with_tasks_as_attributes,
    "grey": lambda path: robot(path, trajstore.Video(), camera=lambda *x: frames(*x)[..., 0]),
    "depth": lambda path: robot(
        path, trajstore.Png(), camera=lambda *x: frames(*x)[..., 0].astype(np.uint16) * 199
    ),
}


@pytest.mark.parametrize("name", VIEWS)
def test_items_equal_those_of_an_export(name, path, tmp_path):
    assert_like_export(VIEWS[name](path), tmp_path)


@pytest.mark.parametrize("name", ["v21_unitree_g1", "v30_rebot"])
def test_real_robots_equal_their_exports(name, samples, path, tmp_path):
    trajstore.import_dataset(samples / "lerobot" / name, path, missing="skip")
    store = trajstore.open(path, "a")
    store.trim({episode.id: (21, 40) for episode in store})
    chunks = {"action": [step / store.metadata["fps"] for step in range(8)]}
    assert_like_export(store, tmp_path, [{"delta_timestamps": chunks}])


def test_a_store_in_a_bucket_is_read_with_the_trainers_credentials(bucket, path, tmp_path):
    url, keywords = bucket
    store = robot(path, trajstore.Video()).copy(url, **keywords)
    credentials = {key: keywords["storage_options"][key] for key in ("key", "secret")}
    assert_like_export(store, tmp_path, READINGS[1:2], storage_options=credentials)


def test_indices_are_checked(path, tmp_path):
    link(robot(path), tmp_path / "link")
    data = dataset(tmp_path / "link", episodes=[1])
    assert data[-1]["index"] == 32
    assert len(list(data)) == 13
    assert_same_items(items(pickle.loads(pickle.dumps(data))), items(data))
    with pytest.raises(trajstore.ArgumentError, match="'wrist'"):
        dataset(tmp_path / "link", delta_timestamps={"wrist": [0]})


EDITS = {
    "delete": (lambda store: store.delete(1), "episodes 1 were deleted"),
    "trim": (lambda store: store.trim({2: (1, None)}), "episodes 2 were deleted or trimmed"),
    "correct": (lambda store: store.set_values({0: {"task": "fold"}}), "'task' were changed"),
    "drop": (lambda store: store.drop_columns("action"), "'action' were changed"),
    "replace": (
        lambda store: store.add_columns(lambda e: {"action": -e["action"]}, replace=True),
        "'action' were changed",
    ),
}


@pytest.mark.parametrize("is_tagged", [False, True])
@pytest.mark.parametrize("name", EDITS)
def test_an_edit_never_changes_a_link(name, is_tagged, path, tmp_path):
    store, root = robot(path, trajstore.Video()), tmp_path / "link"
    if is_tagged:
        store.tag("run")
    link(store, root)
    linked = items(dataset(root))
    unread = dataset(root)

    edit, message = EDITS[name]
    edit(store)
    assert_same_items(items(dataset(root)), linked)
    store.compact()
    store.vacuum()
    for read in (lambda: items(dataset(root)), lambda: items(unread)):
        if is_tagged:
            assert_same_items(read(), linked)
        else:
            with pytest.raises(trajstore.MissingEpisodeError, match=f"{message}.* tag the store"):
                read()


def test_a_link_outlives_appends_renames_and_compaction_without_a_tag(path, tmp_path):
    store = robot(path, trajstore.Video())
    link(store.resized({CAMERA: RESIZED}), tmp_path / "link")
    linked, unread = items(dataset(tmp_path / "link")), dataset(tmp_path / "link")
    store.append(steps(3, 9))
    store.rename_columns({"action": "reward", "reward": "action", CAMERA: "top"})
    store.compact()
    store.vacuum()
    assert_same_items(items(dataset(tmp_path / "link")), linked)
    assert_same_items(items(unread), linked)


def test_a_link_outlives_corrected_tasks_if_each_episode_has_one(path, tmp_path):
    store = robot(path, lengths=[9, 7])
    link(store, tmp_path / "link")
    store.set_values({0: {"task": "fold"}})
    store.compact()
    store.vacuum()
    assert dataset(tmp_path / "link")[0]["task"] == "tâche 0"


def test_a_store_that_is_gone_or_was_made_anew_is_named(path, tmp_path):
    link(robot(path), tmp_path / "link")
    shutil.rmtree(path)
    with pytest.raises(trajstore.StoreNotFoundError, match="If the store has moved"):
        dataset(tmp_path / "link")
    robot(path)
    with pytest.raises(trajstore.StoreNotFoundError, match="another one"):
        dataset(tmp_path / "link")


POLICIES = {
    "act": "chunk_size=4 n_action_steps=4 dim_model=32 dim_feedforward=32 n_encoder_layers=1 "
    "n_vae_encoder_layers=1",
    "diffusion": "horizon=8 n_action_steps=4 drop_n_last_frames=3 down_dims=[16,32]",
}


def train(root, output, policy, start_method, episodes="[0,1,3]"):
    """The losses and the final weights of a few steps of `lerobot-train`."""
    options = [
        *(f"policy.{option}" for option in POLICIES[policy].split()),
        *(f"policy.type={policy}", "policy.device=cpu", "policy.pretrained_backbone_weights=null"),
        *(
            "dataset.repo_id=test/data",
            f"dataset.root={root}",
        ),
        *([f"dataset.episodes={episodes}"] if episodes else []),
        *(
            "dataset.discover_packages_path=trajstore.lerobot",
            "dataset.image_transforms.enable=true",
        ),
        *("trackio.enable=false", "trackio.push_to_hub=false", "policy.push_to_hub=false"),
        *(f"output_dir={output}", "steps=6", "log_freq=1", "batch_size=4", "num_workers=2"),
        f"dataloader_multiprocessing_context={start_method}",
    ]
    command = [sys.executable, "-m", "lerobot.scripts.lerobot_train", *(f"--{x}" for x in options)]
    offline = {"HF_HUB_OFFLINE": "1", "HF_HOME": str(output.parent / "hub")}
    run = subprocess.run(command, env=os.environ | offline, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    weights = output / "checkpoints/last/pretrained_model/model.safetensors"
    return re.findall(r" loss:(\S+)", run.stderr), weights.read_bytes()


@pytest.mark.timeout(900)
@pytest.mark.parametrize("start_method", ["spawn", "fork"])
@pytest.mark.parametrize("policy", POLICIES)
def test_the_trainer_learns_the_same_from_a_link(policy, start_method, path, tmp_path):
    view = edited(path).drop("grid")
    link(view, tmp_path / "link")
    view.to_lerobot(tmp_path / "export")
    losses, weights = train(tmp_path / "link", tmp_path / "run1", policy, start_method)
    assert len(set(losses)) > 3
    assert (losses, weights) == train(tmp_path / "export", tmp_path / "run2", policy, start_method)


def two_robots(folder):
    """An arm with video, and a wider robot with other names and one more camera, as tensors."""
    arm = robot(folder / "arm", trajstore.Video())
    wide = trajstore.open(folder / "wide", "x")
    for tag, length in enumerate((9, 12)):
        joints = 5000 + 100 * tag + np.arange(length)[:, None] + np.arange(5) / 8
        cameras = {"head": frames(tag, length, 32, 48), "wrist": frames(tag + 2, length)}
        wide.append({**cameras, "joints": joints, "action": -joints, "task": ["wave"] * length})
    wide.set_metadata({"fps": 30})
    names = {"head": CAMERA, "wrist": "observation/images/wrist", "joints": "observation/state"}
    return [view.resized({"observation/images": (64, 96)}) for view in (arm, wide.renamed(names))]


@pytest.mark.parametrize("reading", READINGS[:2])
def test_a_joint_link_gives_each_members_items_with_padding(reading, tmp_path):
    views = two_robots(tmp_path)
    link(views, tmp_path / "both", weights=[0.3, 0.7], pad=True)
    alone = {}
    for number, view in enumerate(views):
        view.to_lerobot(tmp_path / f"export{number}")
        for item in dataset(tmp_path / f"export{number}", **reading):
            alone[item["observation.state"].ravel()[0].item()] = item
    joint = pickle.loads(pickle.dumps(dataset(tmp_path / "both", **reading)))
    items = joint.__getitems__(list(range(len(joint))))
    firsts = [item["observation.state"].ravel()[0].item() for item in items]
    assert set(firsts) == alone.keys()
    assert np.mean([item["task"] == "wave" for item in items]) == pytest.approx(0.7, rel=0.01)
    for index, (item, first) in enumerate(zip(items, firsts, strict=True)):
        own, is_wide = alone[first], item["task"] == "wave"
        width = own["action"].shape[-1]
        assert (item["index"], item["task"]) == (index, own["task"])
        assert torch.equal(item["action"][..., :width], own["action"])
        assert not item["action"][..., width:].any()
        assert item["action_padding_mask"].tolist() == [x < width for x in range(5)]
        pixels = [x / 255 if x.dtype == torch.uint8 else x for x in (item[KEY], own[KEY])]
        assert torch.equal(*pixels)
        assert item["observation.images.wrist"].any() == is_wide
        assert item["observation.images.wrist_padding_mask"] == is_wide
        assert item["next.reward"] == own.get("next.reward", 0)


def test_a_split_between_an_episode_and_its_repeat_is_refused(tmp_path):
    link(two_robots(tmp_path), tmp_path / "both", weights=[1, 9], pad=True)
    last = dataset(tmp_path / "both").num_episodes - 1
    with pytest.raises(trajstore.ArgumentError, match="evaluate on training data"):
        dataset(tmp_path / "both", episodes=[last])


@pytest.mark.timeout(900)
def test_the_trainer_learns_from_two_robots(tmp_path):
    link(two_robots(tmp_path), tmp_path / "both", weights=[0.7, 0.3], pad=True)
    losses, _ = train(tmp_path / "both", tmp_path / "run", "act", "fork", episodes=None)
    assert len(set(losses)) > 3
    assert np.isfinite(np.array(losses, float)).all()
    [file] = (tmp_path / "run/checkpoints/last/pretrained_model").glob("*preprocessor*.safetensors")
    used = pytest.importorskip("safetensors.numpy").load_file(file)["action.mean"]
    assert used == pytest.approx(dataset(tmp_path / "both").meta.stats["action"]["mean"])
    assert used.shape == (5,)
