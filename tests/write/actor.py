"""A process that records until it is killed, printing each (tag, steps) that was acknowledged."""

import itertools
import os
import sys

import numpy as np

import trajstore
from trajstore._format import state
from trajstore._write import compaction

state.CHECKPOINT_EVERY, compaction.FAN_IN = 8, 4

path, number, capacity = sys.argv[1], int(sys.argv[2]), int(sys.argv[3])
store = trajstore.open(path, "a", capacity=capacity or None, optional="odd", signals={"y": None})
writer = store.writer(flush_seconds=0.002)
for tag in itertools.count(number * 10_000):
    x = tag * 100 + np.arange(7)
    odd = [value if value % 2 else None for value in x[:-1]]
    if tag % 2:
        steps = {"x": x[:-1], "time": x[:-1], "odd": odd, "y": trajstore.Signal(x[1:], x[1:])}
        store.append(steps, {"x": x[-1]})
    else:
        for t in range(6):
            early = trajstore.Signal([x[t + 1]], [x[t + 1]])
            step = {"x": x[t], "time": x[t], "odd": odd[t], "y": early}
            writer.add(step, done=t == 5, next={"x": x[t + 1]})
            if t % 3 == 2:
                writer.flush()
                os.write(1, b"%d %d\n" % (tag, t + 1))
    os.write(1, b"%d 6\n" % tag)
