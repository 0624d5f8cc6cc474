"""The forked processes of a job."""

import os
import signal
from multiprocessing.connection import Connection

import numpy as np
import pytest
import torch

import trajstore
from tests.episodes import filled


def test_a_worker_that_is_killed_halfway_through_its_reply_is_reported(path, tmp_path):
    driver = os.getpid()

    def send_half(connection, data):
        os.write(connection.fileno(), data[: len(data) // 2])
        os.kill(os.getpid(), signal.SIGKILL)

    def sabotage(episode):
        if os.getpid() != driver:
            Connection._send = send_half
        return episode

    with pytest.raises(trajstore.WorkerError, match="killed"):
        filled(path, [2] * 3).map(sabotage, tmp_path / "out", workers=2)


def test_workers_have_their_own_seeds_and_one_torch_thread(path, tmp_path):
    def draw(episode):
        threads = torch.get_num_threads()
        return {"numpy": np.random.rand(1), "torch": torch.rand(1), "threads": [threads]}

    mapped = filled(path, [2] * 9).map(draw, tmp_path / "out", workers=2)
    # The driver makes the first episode itself, to learn the columns.
    table = mapped.filter(ids=range(1, 9)).to_pandas()
    assert table["numpy"].is_unique
    assert table["torch"].is_unique
    assert (table["threads"] == 1).all()
    assert np.random.rand() not in set(table["numpy"])
