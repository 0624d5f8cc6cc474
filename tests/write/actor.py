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
store = trajstore.open(path, "a", capacity=capacity or None)
writer = store.writer(flush_seconds=0.002)
for tag in itertools.count(number * 10_000):
    x = tag * 100 + np.arange(7)
    if tag % 2:
        store.append({"x": x[:-1]}, {"x": x[-1]})
    else:
        for t in range(6):
            writer.add({"x": x[t]}, done=t == 5, next={"x": x[t + 1]})
            if t % 3 == 2:
                writer.flush()
                os.write(1, b"%d %d\n" % (tag, t + 1))
    os.write(1, b"%d 6\n" % tag)
