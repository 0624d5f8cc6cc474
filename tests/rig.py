"""A store with every kind of optional column and signal."""

import numpy as np

import trajstore
from trajstore import Signal

STEPS = 12
GAPS = [bool(int(x)) for x in "011001011100"]
"""The steps of episode 1 that have the optional columns."""
_PERIOD = 100_000_000


def make_rig(path):
    """Episode 0 lacks all of them, episode 1 has gaps, and episode 2 has every value."""
    video = trajstore.Video(keyframe_interval=4)
    store = trajstore.open(
        path,
        "a",
        optional=["grip", "count", "touch", "skin", "note", "points", "wrist"],
        signals={"force": 0.05, "speech": 0.25, "slow": 0.15, "fast": 0.15, "even": None},
        encodings={"wrist": trajstore.Png(), "points": "list"}
        | dict.fromkeys(["slow", "fast", "even"], video),
    )
    store.set_metadata({"fps": 10})
    steps = np.arange(STEPS)
    times = 1_700_000_000_000_000_001 + steps * _PERIOD
    dense = times[0] + np.arange(4 * STEPS) * (_PERIOD // 4)
    for number, present in enumerate([[False] * STEPS, GAPS, [True] * STEPS]):
        values = 20 * number + steps + 1
        optional = {
            "grip": np.stack([values, -values], axis=1).astype(np.float32),
            "count": 2**60 + steps,
            "touch": steps % 2 == 0,
            "skin": np.tile(values[:, None, None], (1, 20, 10)).astype(np.int16),
            "note": [f"note {value}" for value in values],
            "points": [np.arange(value) for value in values],
            "wrist": _frames(values),
        }
        columns = {
            name: [x if is_there else None for x, is_there in zip(rows, present, strict=True)]
            for name, rows in optional.items()
        }
        columns["even"] = Signal(times, _frames(values))
        if number:
            is_kept = np.repeat(present, 4)
            columns |= {
                "force": Signal(dense[is_kept], 1.0 + np.flatnonzero(is_kept)),
                "speech": Signal(times[::5], ["a", "b", "c"]),
                "slow": Signal(times[::2], _frames(values[::2])),
                "fast": Signal(dense[is_kept], _frames(1 + np.flatnonzero(is_kept))),
            }
        columns |= {"time": times, "observation": values / 2, "action": values / 4}
        store.append(columns | {"reward": values / 8}, {"observation": 0.5}, attrs={"task": "go"})
    return store


def _frames(values):
    return np.tile(3 * values[:, None, None, None], (1, 32, 32, 3)).astype(np.uint8)


def filled(view, name, rules):
    """A column's values at all steps, with each gap filled by the first of `rules` that can."""
    rows = []
    for episode in view:
        there = np.flatnonzero(episode.present(name)).tolist()
        for step in range(episode.length):
            found = {
                "previous": [other for other in there if other <= step][-1:],
                "next": [other for other in there if other >= step][:1],
                "zeros": [step],
            }
            rows.append(episode[name][next(found[rule][0] for rule in rules if found[rule])])
    return np.array(rows)
