import io
import pickle
import tempfile

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import DataLoader

import trajstore
from tests.episodes import episode, filled, stream
from trajstore._train.priorities import SumTree
from trajstore.torch import EpisodeDataset, Mixture, PrioritizedSampler, SliceDataset, SliceLoader


def sample(sampler, size):
    return SliceLoader(sampler._dataset, sampler=sampler).sample(size)


def addresses(batch):
    return list(zip(batch["_episode"].tolist(), batch["_start"].tolist(), strict=True))


def test_chances_and_weights_follow_the_priorities(path):
    dataset = SliceDataset(filled(path, [3, 3]).select("action"), 2)
    sampler = PrioritizedSampler(dataset, 4, alpha=0.5, beta=0.4)
    sampler.update([0, 0, 1, 1], [0, 1, 0, 1], torch.tensor([1.0, 4, 9, 16], requires_grad=True))
    for beta in (0.4, 1):
        sampler.beta = beta
        batch = sample(sampler, 50_000)
        masses = 2 * batch["_episode"] + batch["_start"] + 1
        np.testing.assert_allclose(masses.bincount()[1:] / 50_000, [0.1, 0.2, 0.3, 0.4], atol=0.01)
        torch.testing.assert_close(batch["_weight"], masses.float() ** -beta)


def test_equal_priorities_are_uniform_over_slices(path):
    dataset = SliceDataset(filled(path, [10, 1000]).select("action"), 4)
    batch = sample(PrioritizedSampler(dataset, 1), 200_000)
    assert (batch["_episode"] == 0).float().mean() == pytest.approx(7 / 1004, rel=0.1)


def test_priorities_at_the_ends_of_short_episodes_make_no_slices(path):
    sampler = PrioritizedSampler(SliceDataset(filled(path, [2, 1, 3, 3, 1]), 3), 1)
    with pytest.raises(ValueError, match="never had a slice"):
        sampler.update(range(5), [1, 0, 2, 2, 0], 1e6)
    assert set(addresses(sample(sampler, 200))) == {(2, 0), (3, 0)}


@pytest.mark.parametrize("size", [7, 5000, 100_000, 1_100_000])
def test_the_tree_never_lands_on_a_zero(size):
    chance = np.random.default_rng(size)
    tree = SumTree(np.ones(size), size)
    live = np.unique(chance.integers(1, size - 1, 300))
    tree.set(np.arange(size), 0.0)
    tree.set(live, 10.0 ** chance.uniform(-12, 12, len(live)))
    edges = tree.leaves[live].cumsum() / tree.total
    fractions = np.concatenate([[0, 1], edges, np.nextafter(edges, 0), np.nextafter(edges, 2)])
    assert (tree.leaves[tree.find(fractions)] > 0).all()
    fractions = chance.random(1000)
    assert (tree.find(fractions) == live[edges.searchsorted(fractions)]).all()


@given(st.data())
def test_priorities_follow_a_live_store(data):
    """Against a dict, through appends, running episodes, evictions, compactions and restarts."""
    options = {"pad": (data.draw(st.integers(0, 2)), 1), "stride": data.draw(st.integers(1, 3))}
    with tempfile.TemporaryDirectory() as folder, trajstore.open(folder, "x", capacity=40) as store:
        dataset, writer = SliceDataset(store.select("action"), 3, **options), store.writer()
        sampler, model, highest, steps = PrioritizedSampler(dataset, 1, alpha=1), {}, 1, 0
        calls = st.sampled_from(["append", "stream", "stream", "delete", "compact", "restart"])
        for call in data.draw(st.lists(calls, min_size=4, max_size=12)):
            state, length = (
                sampler.state_dict() if call == "restart" else None,
                data.draw(st.integers(1, 15)),
            )
            if call == "stream":
                stream(writer, 0, steps, steps + length, done := length % 4 == 0)
                writer.flush()
                steps = 0 if done else steps + length
            elif call == "compact":
                store.compact()
            elif call == "delete":
                store.delete(store.episode_ids[length % 3 :][:1])
            else:
                store.append(episode(1, length))
            dataset.refresh()
            if state:
                sampler = PrioritizedSampler(dataset, 1, alpha=1)
                sampler.load_state_dict(state)
            live = (
                addresses(dataset.__getitems__(range(len(dataset))).batch) if len(dataset) else []
            )
            targets = [*model][:2] + live[length % 4 :: 3]
            model = {address: model.get(address, highest) for address in live}
            priorities = {address: data.draw(st.integers(0, 9)) for address in targets}
            sampler.update(
                [a[0] for a in priorities], [a[1] for a in priorities], [*priorities.values()]
            )
            model |= {address: value for address, value in priorities.items() if address in model}
            highest = max([highest, *model.values()])
            # One draw for each unit of priority, evenly spread, finds each slice that often.
            [member], total = sampler._members, sum(model.values())
            assert member.tree.total == total
            at, starts, _ = member.draw((np.arange(total) + 0.5) / max(total, 1))
            drawn = zip(member.slices.episodes.id[at].tolist(), starts.tolist(), strict=True)
            assert sorted(drawn) == [address for address, n in model.items() for _ in range(n)]


def test_a_resumed_run_equals_the_unbroken_one(path):
    def run(loader, sampler, count):
        drawn = []
        for _, batch in zip(range(count), loader, strict=False):
            sampler.update(batch["_episode"], batch["_start"], batch["action"][:, 0] % 5 + 0.1)
            drawn.append((addresses(batch), batch["_weight"].tolist()))
        return drawn

    def started():
        sampler = PrioritizedSampler(dataset, 4, follow=True)
        return SliceLoader(dataset, sampler=sampler), sampler

    dataset = SliceDataset(filled(path, [20, 9]), 2)
    unbroken, broken, resumed = started(), started(), started()
    first = run(*broken, 5)
    torch.save(broken[0].state_dict(), file := io.BytesIO())
    resumed[0].load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    assert first + run(*resumed, 5) == run(*unbroken, 10)


def test_workers_get_the_weights(path):
    dataset = SliceDataset(filled(path, [3]), 2)
    sampler = PrioritizedSampler(dataset, 50, alpha=1, beta=1, num_batches=1)
    sampler.update([0, 0], [0, 1], [1, 2])
    workers = {"num_workers": 1, "multiprocessing_context": "fork"}
    [batch] = DataLoader(dataset, sampler=sampler, batch_size=None, **workers)
    assert torch.equal(batch["_weight"], 1 / (batch["_start"] + 1))


def test_bad_priorities_are_refused_and_change_nothing(path):
    sampler = PrioritizedSampler(SliceDataset(filled(path, [3]), 2), 1)
    sampler.update([0], [0], [0])
    for bad, message in [
        ([5, -1], "-1"),
        ([5, np.nan], "nan"),
        ([5, np.inf], "inf"),
        ([5], "shape"),
    ]:
        with pytest.raises(ValueError, match=message):
            sampler.update([0, 0], [0, 1], bad)
    assert set(addresses(sample(sampler, 50))) == {(0, 1)}
    sampler.update([0], [1], [0])
    with pytest.raises(ValueError, match="every priority"):
        sample(sampler, 1)
    with pytest.raises(ValueError, match="beta"):
        sampler.beta = -1


@pytest.mark.parametrize("follow", [False, True])
@pytest.mark.parametrize("address", [(2, 0), (-1, 0), (0, 1), (0, -2), (0, 8), (1, 4), (3, 0)])
def test_an_update_for_what_was_never_a_slice_is_refused_whole(path, address, follow):
    view = filled(path, [9, 5, 9]).filter(ids=[0, 1])
    mixture = Mixture([SliceDataset(view, 2, stride=2)] * 2)
    sampler = PrioritizedSampler(mixture, 1, follow=follow)
    with pytest.raises(trajstore.Error, match=f"step {address[1]} of episode {address[0]}"):
        sampler.update([0, address[0]], [0, address[1]], 1e9, sources=[0, 1])
    assert set(sample(sampler, 50)["_weight"].tolist()) == {1}


@pytest.mark.parametrize("episodes", [3, 8, 60])
def test_swapped_ids_and_starts_are_refused_in_a_replay_too(path, no_sync, episodes):
    store = filled(path, [20], capacity=60)
    sampler = PrioritizedSampler(SliceDataset(store, 1), 1, follow=True)
    for tag in range(1, episodes):
        store.append(episode(tag, 20))
        batch = sample(sampler, 64)
    with pytest.raises(trajstore.Error, match="never had a slice"):
        sampler.update(batch["_start"], batch["_episode"], 1)


@pytest.mark.parametrize("whole", [False, True])
def test_an_update_for_slices_that_have_gone_since_their_draw_is_ignored(path, whole):
    store = filled(path, [9, 9, 9, 9, 30])
    view = store.filter(lambda episodes: episodes.tag >= 0)
    dataset = EpisodeDataset(view) if whole else SliceDataset(view, 3, pad=(2, 2), stride=2)
    sampler = PrioritizedSampler(dataset, 1, follow=True)
    batch = sample(sampler, 500)
    for edit in (
        lambda: store.trim({1: (1, None)}),
        lambda: store.trim({2: (0, 4)}),
        lambda: store.set_attrs({3: {"tag": -1}}),
        lambda: store.delete([0, 4]),
        lambda: store.delete([1, 2, 3]),
    ):
        edit()
        dataset.refresh()
        sampler.update(batch["_episode"], batch["_start"], 2)


def test_an_update_may_name_the_newer_slices_that_a_worker_drew_instead(path):
    store = filled(path, [5], capacity=9)
    dataset = SliceDataset(store, 1)
    sampler, in_worker = (
        PrioritizedSampler(dataset, 50, follow=True),
        pickle.loads(pickle.dumps(dataset)),
    )
    request = next(iter(sampler))
    store.append(episode(1, 9))
    store.vacuum()
    batch = in_worker[pickle.loads(pickle.dumps(request))]
    sampler.update(batch["_episode"], batch["_start"], batch["_start"] == 7)
    assert set(addresses(sample(sampler, 20))) == {(1, 7)}
