import pickle
import random
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from torch.utils.data import DataLoader

import trajstore
from tests.episodes import code, episode, filled
from trajstore.torch import SliceDataset, SliceLoader, SliceSampler


@pytest.mark.parametrize("capacity", [0, 60])
def test_writers_are_killed_at_random_while_a_learner_follows(path, capacity):
    def start(number):
        command = [
            sys.executable,
            Path(__file__).with_name("actor.py"),
            path,
            str(number),
            str(capacity),
        ]
        return subprocess.Popen(command, stdout=subprocess.PIPE)

    def kill(actor):
        with actor:
            assert actor.poll() is None
            actor.kill()
            acknowledged.update(tuple(map(int, line.split())) for line in actor.stdout)

    chance, acknowledged = random.Random(0), {}
    actors = [start(number) for number in range(3)]  # They race to create the store.
    try:
        for actor in actors:
            acknowledged.update([tuple(map(int, actor.stdout.readline().split()))])
        dataset = SliceDataset(trajstore.open(path), 2, next="x")
        batches = iter(SliceLoader(dataset, 32, follow=True))
        seen = set()
        for number in range(3, 9):
            deadline = time.monotonic() + chance.uniform(0.3, 0.7)
            while time.monotonic() < deadline or len(seen) < number:  # A busy disk takes longer.
                batch = next(batches)
                seen.update(batch["_episode"].tolist())
                assert (batch["x"][:, 0] % 100 == batch["_start"]).all()
                assert (batch["next"]["x"] == batch["x"][:, :1] + batch["x"].new([1, 2])).all()
            kill(actors.pop(chance.randrange(3)))
            actors.append(start(number))
    finally:
        for actor in actors:
            kill(actor)

    store = trajstore.open(path, "a")
    held = {int(one["x"][0]) // 100: one for one in store}
    assert len(held) == len(store) > 5
    for tag, one in held.items():
        assert [*one["x"], one.final["x"]] == [tag * 100 + t for t in range(one.length + 1)]
        assert one["odd"].tolist() == (one["x"] * (one["x"] % 2)).tolist()
        assert one["y"].tolist() == [0, *one["x"][1:]]
        assert one.signal("y").values.tolist() == (one["x"] + 1).tolist()
        assert one.length >= acknowledged.get(tag, 0)
    assert capacity or acknowledged.keys() <= held.keys()
    store.vacuum()
    assert store.verify() == []
    newest = store.append({"x": range(60), "time": range(60)}, {"x": 60})
    assert not capacity or list(store.episode_ids) == [newest]  # The dead hold no episode back.


def test_exactly_one_of_many_creates_a_store(path):
    def create(_):
        try:
            return trajstore.open(path, "x")
        except FileExistsError:
            return None

    with ThreadPoolExecutor(8) as pool:
        assert sum(store is not None for store in pool.map(create, range(8))) == 1


@pytest.mark.parametrize("context", [None, "fork", "spawn"])
def test_following_sees_new_episodes_and_survives_eviction(path, context, no_sync):
    store = filled(path, [10] * 6, capacity=60)
    view = trajstore.open(path, cache_bytes=0).filter(lambda episodes: episodes.tag % 7 != 6)
    dataset = SliceDataset(view, 4)
    if context:
        sampler = SliceSampler(dataset, 64, num_batches=28, follow=True)
        options = {"num_workers": 1, "multiprocessing_context": context}
        batches = iter(DataLoader(dataset, sampler=sampler, batch_size=None, **options))
    else:
        batches = iter(SliceLoader(dataset, 64, num_batches=28, follow=True))
    for tag in range(6, 20):
        store.append(episode(tag, 10))
        store.vacuum()
        for _ in range(2):
            batch = next(batches)
            assert (batch["action"][:, 0].numpy() == code(batch["_episode"], batch["_start"])).all()
            assert not (batch["_episode"] % 7 == 6).any()
    assert batch["_episode"].max() >= 17
    assert next(batches, None) is None  # torch may abort a spawned worker that is left midway.


@pytest.mark.parametrize("evicted", [1, 6])
def test_slices_that_go_between_drawing_and_reading_are_drawn_again(path, evicted):
    store = filled(path, [10] * 6, capacity=60)
    dataset = SliceDataset(trajstore.open(path), 4)
    draws = [next(iter(SliceSampler(dataset, 64, follow=follow))) for follow in (True, False)]
    store.extend(episode(tag, 10) for tag in range(6, 6 + evicted))
    store.vacuum()
    following, still = pickle.loads(pickle.dumps(draws))
    batch = dataset[following]
    assert (len(batch["action"]), batch["_episode"].min()) == (64, evicted)
    assert (batch["action"][:, 0].numpy() == code(batch["_episode"], batch["_start"])).all()
    with pytest.raises(trajstore.MissingEpisodeError, match="follow=True"):
        dataset[still]
