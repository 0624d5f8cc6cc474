"""Every batch equals what plain NumPy makes of the same episodes, whatever the keywords."""

from collections import Counter

import numpy as np
import pytest

import trajstore
from trajstore import numpy as tn

ORDERS = ["sequential", "shuffled", "blocks", "random", "random_episode", "priorities"]
RELATIVE = trajstore.Relative("action", to="state", absolute=[1])


def make_episodes(rng, path, width=2):
    """A store, and by id the first step and the columns, which are indexed by step."""
    store, episodes = trajstore.open(path, "x", optional=["force", "ok"]), {}
    dtype = np.float32 if width == 2 else np.float64
    for episode in range(5):
        length = 40 if episode == 0 else int(rng.choice([1, 2, 7, 19, 33]))
        code = 1000.0 * episode + np.arange(length + 1)
        columns = {
            "state": (code[:, None] * [1, -1, 2][:width]).astype(dtype),
            "action": (code[:-1, None] * [3, 0.5, 7][:width]).astype(dtype),
            "force": code[:-1],
            "has_force": (rng.random(length) < 0.7) | (episode == 0),
            "ok": (rng.random(length) < 0.3).cumsum() % 2 == episode % 2,
            "terminated": rng.random(length) < 0.05 + 0.5 * (np.arange(length) == length - 1),
        }
        steps = {
            "state": columns["state"][:-1],
            "action": columns["action"],
            "terminated": columns["terminated"],
            "force": [
                x if has else None for x, has in zip(code, columns["has_force"], strict=False)
            ],
            "ok": [x if x or step % 2 else None for step, x in enumerate(columns["ok"])],
        }
        store.append(steps, final={"state": columns["state"][-1]})
        episodes[episode] = 0, columns
    if rng.random() < 0.3:
        store.trim({0: (5, None)})
        episodes[0] = 5, episodes[0][1]
    return store.select("state", "action", "force"), episodes


def make_options(rng, across=False):
    length = int(rng.integers(1, 5))
    names = [name for name in ("state", "action", "force") if rng.random() < 0.4]
    options = {
        "length": length,
        "every": int(rng.choice([1, 2, 3, 5])),
        "stride": int(rng.choice([1, 1, 2, 3])),
        "where": "ok" if rng.random() < 0.7 else None,
        "pad": tuple(rng.integers(length, size=2).tolist()),
        "next": ["state"] if rng.random() < 0.6 else [],
        "relative": RELATIVE if rng.random() < 0.5 else None,
        "offsets": {name: rng.integers(-4, 7, rng.integers(1, 4)).tolist() for name in names},
        "n_step": None,
        "across_episodes": across,
    }
    if rng.random() < 0.6:
        terminated = "terminated" if rng.random() < 0.8 else None
        n = int(rng.integers(1, 5))
        options["n_step"] = trajstore.NStep(n, 0.5, reward="force", terminated=terminated)
    return options | ({"pad": (0, 0), "relative": None, "offsets": {}} if across else {})


def all_steps(episodes):
    return [
        (i, x) for i, (first, columns) in episodes.items() for x in range(first, len(columns["ok"]))
    ]


def expected_starts(episodes, length, every, stride, where, pad, across_episodes, **_):
    found, chain = [], all_steps(episodes)
    for episode, (first, columns) in episodes.items():
        stop, lead = len(columns["action"]), pad[0] * every
        starts = range(first - lead, stop - (length - 1 - pad[1]) * every, stride)
        if lead and stop - first < every:
            starts = [start for start in starts if start >= first]
        if across_episodes:
            possible = chain[: len(chain) - (length - 1) * every]
            starts = [x for x in range(first, stop, stride) if (episode, x) in possible]
        found += [(episode, x) for x in starts if not where or columns[where][max(x, first)]]
    return found


def expected_return(first, columns, step, every, n_step):
    """The return and the discount of one step."""
    stop, total, discount = len(columns["action"]), 0.0, 1.0
    if not first <= step < stop:
        return 0, 0
    for begin in range(step, stop, every)[: n_step.n]:
        for at in range(begin, min(begin + every, stop)):
            total += discount * columns["force"][at] * columns["has_force"][at]
            if n_step.terminated and columns["terminated"][at]:
                return total, 0
        discount *= n_step.discount
    return total, discount


def expected_slice(episodes, episode, start, **options):
    if not options["across_episodes"]:
        return expected_in_episode(*episodes[episode], start, **options)
    chain = all_steps(episodes)
    steps = chain[chain.index((episode, start)) :: options["every"]][: options["length"]]
    parts = [expected_in_episode(*episodes[i], x, **options | {"length": 1}) for i, x in steps]
    leaves = {path: np.hstack([x[path][None] for x in parts])[0] for path in parts[0]}
    is_first = [x - options["every"] < episodes[i][0] for i, x in steps]
    return leaves | {"_length": parts[0]["_length"], "_is_first": np.array(is_first)}


def expected_in_episode(first, columns, start, length, every, next, offsets, relative, n_step, **_):
    stop, steps = len(columns["action"]), start + every * np.arange(length)
    leaves = {"_mask": (first <= steps) & (steps < stop), "_length": np.int64(stop)}
    if n_step:
        pairs = np.float32([expected_return(first, columns, x, every, n_step) for x in steps])
        leaves |= {"_return": pairs[:, 0], "_discount": pairs[:, 1]}
    for name in ("state", "action", "force"):
        steps = start + every * np.array(offsets.get(name, range(length)))
        last = len(columns[name]) - 1
        leaves[name] = columns[name][steps.clip(first, last)]
        if name in next:
            # A stack of frames moves as a whole, and no further than to its episode's end.
            n = n_step.n if n_step else 1
            hop = every * max(1, len(range(start, stop, every)[:n]) if name in offsets else n)
            leaves[f"next/{name}"] = columns[name][(steps + hop).clip(first, last)]
        if name in offsets:
            leaves[f"_masks/{name}"] = (first <= steps) & (steps <= last)
        if name == "force":
            leaves["_present/force"] = columns["has_force"][steps.clip(first, last)]
            leaves["force"] = leaves["force"] * leaves["_present/force"]
    if relative:
        is_relative = np.arange(columns["state"].shape[1]) != 1
        leaves["action"] -= columns["state"][max(start, first)] * is_relative
    return leaves


def widened(leaves, is_narrow):
    """A slice as a padded mixture gives it, if a member with no force has narrower vectors."""
    leaves = dict(leaves)
    for path in leaves.keys() & {"state", "action", "next/state"}:
        values = np.zeros((len(leaves[path]), 3))
        values[:, : 3 - is_narrow] = leaves[path]
        present = np.broadcast_to(np.arange(3) < 3 - is_narrow, values.shape)
        leaves |= {path: values, f"_present/{path}": present}
    for path in leaves.keys() & {"force", "_present/force", "_masks/force"} if is_narrow else ():
        leaves[path] = np.zeros_like(leaves[path])
    return leaves


def flat(batch, prefix=""):
    leaves = {}
    for key, value in batch.items():
        leaves |= (
            flat(value, f"{prefix}{key}/") if isinstance(value, dict) else {prefix + key: value}
        )
    return leaves


def batches(dataset, order, seed):
    if order == "priorities":
        sampler = tn.PrioritizedSampler(dataset, 16, seed=seed, num_batches=3)
        return list(tn.SliceLoader(dataset, sampler=sampler))
    options = {"num_batches": 3} if order.startswith("random") else {}
    if order == "blocks":
        options["window_bytes"] = 8000 if seed % 2 else 1 << 20
    return list(tn.SliceLoader(dataset, 16, order=order, seed=seed, **options))


def assert_row(leaves, row, expected):
    assert leaves.keys() - {"_episode", "_start", "_weight", "_source"} == expected.keys()
    for path, values in expected.items():
        assert leaves[path].dtype == values.dtype, path
        assert leaves[path][row].tolist() == values.tolist(), path


@pytest.mark.parametrize("seed", range(60))
def test_batches_equal_the_reference_in_every_order(tmp_path, seed):
    rng = np.random.default_rng(seed)
    view, episodes = make_episodes(rng, tmp_path / "s")
    options = make_options(rng, across=seed % 3 == 0)
    starts = expected_starts(episodes, **options)
    dataset = tn.SliceDataset(view, **options)
    assert len(dataset) == len(starts)
    for order in ORDERS:
        seen = []
        for leaves in map(flat, batches(dataset, order, seed)):
            addresses = zip(leaves["_episode"].tolist(), leaves["_start"].tolist(), strict=True)
            for row, (episode, start) in enumerate(addresses):
                assert_row(leaves, row, expected_slice(episodes, episode, start, **options))
                assert leaves["_mask"][row].any()
                seen.append((episode, start))
        assert set(seen) <= set(starts)
        if order in ("shuffled", "blocks"):
            assert Counter(seen) == Counter(starts)
        if order == "sequential":
            assert seen == starts


@pytest.mark.parametrize("seed", range(100, 115))
def test_a_padded_mixture_equals_the_reference_in_every_order(tmp_path, seed):
    rng = np.random.default_rng(seed)
    narrow, narrow_episodes = make_episodes(rng, tmp_path / "narrow")
    wide, wide_episodes = make_episodes(rng, tmp_path / "wide", width=3)
    shared, episodes = make_options(rng, across=seed % 3 == 0), [narrow_episodes, wide_episodes]
    own = {key: x for key, x in make_options(rng).items() if key in ("every", "stride", "where")}
    options = [shared, shared | own]
    offsets = {name: x for name, x in shared["offsets"].items() if name != "force"}
    members = [
        tn.SliceDataset(narrow.drop("force"), **shared | {"offsets": offsets}),
        tn.SliceDataset(wide, **options[1]),
    ]
    mixture = tn.Mixture(members, weights=[1, 2] if seed % 2 else None, pad=True)
    starts = {(i, *x) for i in range(2) for x in expected_starts(episodes[i], **options[i])}
    for order in ORDERS:
        seen = set()
        for leaves in map(flat, batches(mixture, order, seed)):
            addresses = np.stack([leaves[x] for x in ("_source", "_episode", "_start")], axis=1)
            for row, (member, episode, start) in enumerate(addresses.tolist()):
                expected = expected_slice(episodes[member], episode, start, **options[member])
                assert_row(leaves, row, widened(expected, is_narrow=member == 0))
                seen.add((member, episode, start))
        assert seen == starts if order in ("sequential", "shuffled", "blocks") else seen <= starts
