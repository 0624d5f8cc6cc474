import threading
import weakref
from collections import OrderedDict, namedtuple
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import cache
from itertools import islice
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import torch
from tensordict import TensorDict, tensorclass
from torch.utils.data import ConcatDataset, DataLoader

from tests.episodes import assert_same, filled
from trajstore._columns.schema import flatten
from trajstore.torch import (
    EpisodeDataset,
    Mixture,
    ReplayBuffer,
    SliceDataset,
    SliceLoader,
    _tensors,
)
from trajstore.torch._tensors import map_tensors

needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


class SlowCopy:
    """A copy that reads its source only when it is waited for, and does not keep it alive."""

    def __init__(self, cuda):
        self.cuda, self.pairs = cuda, []

    def begin(self, tensor):
        target = torch.zeros_like(tensor)
        self.pairs.append((self.cuda.buffers[tensor.data_ptr()][: tensor.nbytes], target))
        return target

    def query(self):
        return not self.pairs

    def synchronize(self):
        for memory, target in self.pairs:
            target.view(-1).view(torch.uint8)[:] = torch.from_numpy(memory)
        self.pairs = []


class SlowCuda:
    """Pinned memory is scribbled on the moment that it is let go, as if it had been reused.

    As in torch's `CachingHostAllocator.h`, that waits for the user's copies that were recorded.
    """

    def __init__(self, device):
        self.buffers, self.staged, self.copies = {}, [], []
        self.storages, self.recorded = {}, {}

    def pinned_bytes(self, size):
        memory = np.empty(size, np.uint8)
        self.buffers[memory.ctypes.data] = memory
        weakref.finalize(lease := memory[:], self.free, memory)
        tensor = torch.from_numpy(lease)
        self.storages[memory.ctypes.data] = tensor.untyped_storage()._cdata
        return tensor

    def free(self, memory):
        del self.storages[memory.ctypes.data]
        for finish in self.recorded.pop(memory.ctypes.data, ()):
            finish()
        memory.fill(0xAB)

    def users_copy(self, tensor):
        """`tensor.to("cuda", non_blocking=True)`. Returns a function that waits for the result."""
        address, storage = tensor.data_ptr(), tensor.untyped_storage()
        block = storage.data_ptr()
        source = self.buffers[block][address - block :][: tensor.nbytes]
        finish = cache(lambda dtype=tensor.dtype: torch.from_numpy(source.copy()).view(dtype))
        # `record_event` finds a block by the storage that owns it, or else by its first address.
        if self.storages[block] == storage._cdata or address == block:
            self.recorded.setdefault(block, []).append(finish)
        return finish

    def pinned(self, tensor):
        if tensor.data_ptr() in self.buffers:
            return tensor
        self.staged.append(tensor.shape)
        return self.pinned_bytes(tensor.nbytes).view(tensor.dtype).view(tensor.shape).copy_(tensor)

    def copy(self, batch):
        self.copies.append(event := SlowCopy(self))
        return map_tensors(event.begin, batch), event

    def hand_over(self, copies, event):
        event.is_handed_over = True


@pytest.fixture
def pretend(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(_tensors, "Cuda", SlowCuda)
    monkeypatch.setattr("trajstore._train.loader._MIN_PREFETCH_SECONDS", -1)


@pytest.fixture(
    params=[None, lambda batch: batch | {"twice": batch["action"] * 2}], ids=["plain", "transform"]
)
def dataset(path, request):
    return SliceDataset(filled(path, [40, 30]), 3, next="obs/state", transform=request.param)


def expected(dataset):
    return list(SliceLoader(dataset, 4, num_batches=30))


def test_no_buffer_is_let_go_before_its_copy_ends(dataset, pretend):
    loader, held = SliceLoader(dataset, 4, device="cuda"), []
    cuda = loader._transfer._cuda
    for batch in islice(loader, 30):
        held.append(batch)
        assert sum(not copy.query() for copy in list(cuda.copies)) <= _tensors.MAX_IN_FLIGHT + 1
    assert all(copy.query() for copy in cuda.copies)
    assert sum(hasattr(copy, "is_handed_over") for copy in cuda.copies) == 30
    assert_same(held, expected(dataset))


def test_pinned_batches_are_gathered_in_place_and_never_change(dataset, pretend):
    loader = SliceLoader(dataset, 4, pin_memory=True, num_batches=30)
    held, cuda = list(loader), loader._transfer._cuda
    assert_same(held, expected(dataset))
    assert all(
        x.data_ptr() in cuda.buffers for x in flatten(held[0]).values() if torch.is_tensor(x)
    )
    assert cuda.staged.count((4, 3, 12, 12)) == (30 if dataset._transform else 1)


@pytest.mark.filterwarnings("ignore:.*no accelerator is found")
def test_pinning_works_with_or_without_a_gpu(dataset):
    batches = list(SliceLoader(dataset, 4, num_batches=30, pin_memory=True))
    assert_same(batches, expected(dataset))
    plain = next(iter(DataLoader(dataset, 4, pin_memory=True)))
    assert_same(plain, dataset.read([0] * 4, range(4)))
    assert (
        batches[0]["action"].is_pinned() == plain["action"].is_pinned() == torch.cuda.is_available()
    )


def test_any_other_device_gets_a_plain_copy(dataset):
    batch = SliceLoader(dataset, 4, device="meta").sample()
    assert (batch["obs"]["image"].device.type, batch["note"][0][0][0]) == ("meta", "é")


def test_a_users_own_copy_of_part_of_a_batch_outlives_the_batch(dataset, pretend):
    loader = SliceLoader(dataset, 4, pin_memory=True, num_batches=30)
    copies = [loader._transfer._cuda.users_copy(batch["action"][2:]) for batch in loader]
    wanted = [batch["action"][2:].flatten() for batch in expected(dataset)]
    assert_same([finish() for finish in copies], wanted)


@pytest.mark.parametrize("options", [{"pin_memory": True}, {"device": "cuda"}], ids=str)
def test_only_the_users_thread_calls_cuda_so_a_graph_capture_goes_on(
    path, pretend, monkeypatch, options
):
    def watched(method):
        return lambda *arguments: threads.add(threading.current_thread()) or method(*arguments)

    for name in ("pinned_bytes", "pinned", "copy", "hand_over"):
        monkeypatch.setattr(SlowCuda, name, watched(getattr(SlowCuda, name)))
    for name in ("query", "synchronize"):
        monkeypatch.setattr(SlowCopy, name, watched(getattr(SlowCopy, name)))
    threads, store = set(), filled(path, [2, 40, 9, 30])
    for dataset in (SliceDataset(store, 3), EpisodeDataset(store, packed=True)):
        batches = list(SliceLoader(dataset, 2, num_batches=30, **options))
        assert_same(batches, list(SliceLoader(dataset, 2, num_batches=30)))
    assert threads == {threading.current_thread()}


@pytest.mark.parametrize("options", [{}, {"device": "cpu"}, {"pin_memory": False}], ids=str)
def test_a_loader_for_the_cpu_never_calls_cuda(path, monkeypatch, options):
    store = filled(path, [9])
    monkeypatch.setattr(torch, "cuda", None)
    assert len(list(SliceLoader(SliceDataset(store, 2), 2, num_batches=3, **options))) == 3
    with ReplayBuffer(store, **options) as buffer:
        assert buffer.sample(2)["action"].is_cpu


@pytest.fixture
def pinning(monkeypatch):
    """As in ATen, pinning copies to memory with the same strides, and is for the CPU only."""

    def pin_memory(tensor):
        layout = tensor.shape, tensor.stride()
        return torch.empty_strided(*layout, dtype=tensor.dtype, device="cpu").copy_(tensor)

    def empty(*arguments, pin_memory=False, **options):
        tensor = plain_empty(*arguments, **options)
        assert tensor.is_cpu or not pin_memory
        return tensor

    plain_empty = torch.empty
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.Tensor, "pin_memory", pin_memory)
    monkeypatch.setattr(torch, "empty", empty)


def test_tensors_whose_elements_overlap_are_pinned(path, pinning):
    def transform(batch):
        action = batch["action"]
        return [action[:, None].expand(-1, 5, -1), action.unfold(1, 2, 1), action.T]

    dataset = SliceDataset(filled(path, [9]), 3, transform=transform)
    pinned = SliceLoader(dataset, 4, pin_memory=True).sample()
    assert_same(pinned, SliceLoader(dataset, 4).sample())
    assert pinned[2].stride() == (1, 3)


def test_the_default_device_changes_nothing(path, pinning):
    def batches():
        sequential = {"order": "sequential", "pin_memory": True}
        loaders = [SliceLoader(x, 3, **sequential) for x in (slices, Mixture([episodes] * 2))]
        loaders += [DataLoader(ConcatDataset([x]), 3) for x in (slices, episodes)]
        return [list(loader) for loader in (*loaders, DataLoader(store.drop("note"), 1))]

    store = filled(path, [4, 6])
    slices = SliceDataset(store, 2, transform=lambda batch: batch | {"mix": 0.5})
    episodes = EpisodeDataset(store, attrs="tag")
    expected = batches()
    with torch.device("meta"), mock.patch.object(torch.Tensor, "item", return_value=0):
        found = batches()  # `DataLoader` itself reads its seed from a tensor on that device.
    assert_same(found, expected)


class Gpus(threading.local):
    """Each thread begins on GPU 0, and `cudaSetDevice` makes a context, as in CUDA 12."""

    current = 0

    def __init__(self, contexts):
        self.contexts = contexts

    def exchange(self, index):
        previous, self.current = self.current, index
        self.contexts.add(index)
        return previous

    def restore(self, index):
        self.current = index

    def stream(self, device=None):
        return mock.Mock(device=device or torch.device("cuda", self.current))

    def pin(self, size, dtype, device, pin_memory):
        self.contexts.add(min(self.contexts, default=self.current))  # Any that there is will do.
        return torch.zeros(size, dtype=dtype)


@pytest.mark.parametrize("device", [None, torch.device("cuda", 1)], ids=str)
def test_a_rank_makes_no_context_on_another_gpu(monkeypatch, device):
    gpus = Gpus(contexts := set())
    imitations = {
        "current_device": lambda: gpus.current,
        "_exchange_device": gpus.exchange,
        "_maybe_exchange_device": gpus.restore,
        "_get_device_index": lambda device, *_, **__: device.index if device else gpus.current,
        "Stream": gpus.stream,
        "current_stream": gpus.stream,
        "set_stream": lambda stream: gpus.exchange(stream.device.index),
    }
    for name, imitation in imitations.items():
        monkeypatch.setattr(torch.cuda, name, imitation)
    monkeypatch.setattr(torch, "empty", gpus.pin)
    cuda = _tensors.Cuda(device)
    gpus.exchange(1)  # The model moves to this rank's GPU after the loader is made.
    with ThreadPoolExecutor(1) as prefetcher:
        prefetcher.submit(cuda.pinned_bytes, 8).result()
        if device:
            prefetcher.submit(cuda.copy, {}).result()
    assert contexts == {1}


@dataclass(frozen=True, slots=True)
class Example:
    action: torch.Tensor
    more: dict = field(init=False)

    def __post_init__(self):
        object.__setattr__(self, "more", {"twice": self.action * 2})
        object.__setattr__(self, "action", self.action + 1)


@tensorclass
class Tensors:
    action: torch.Tensor


@pytest.mark.parametrize(
    "container",
    [
        Example,
        SimpleNamespace,
        OrderedDict,
        TensorDict,
        Tensors,
        namedtuple("Pair", "action"),
    ],
    ids=lambda container: container.__name__,
)
def test_a_transforms_container_reaches_the_device_and_keeps_its_type(path, pretend, container):
    def action_of(batch):
        return batch["action"] if container in (OrderedDict, TensorDict) else batch.action

    dataset = SliceDataset(filled(path, [9]), 3, transform=lambda x: container(action=x["action"]))
    moved = SliceLoader(dataset, 4, device="meta").sample()
    assert (type(moved), action_of(moved).device.type) == (container, "meta")
    assert container is not Example or moved.more["twice"].is_meta
    [copied] = loader = SliceLoader(dataset, 4, device="cuda", num_batches=1)
    [plain] = SliceLoader(dataset, 4, num_batches=1)
    assert loader._transfer._cuda.staged
    assert torch.equal(action_of(copied), action_of(plain))


def test_float64_is_not_rounded_for_an_apple_gpu(store, monkeypatch):
    store.append({"obs": {"state": np.arange(4) / 3}})
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: False)
    with pytest.raises(ValueError, match="no Apple GPU"):
        SliceLoader(SliceDataset(store, 2), 2, device="mps")

    to = torch.Tensor.to
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    monkeypatch.setattr(torch.Tensor, "to", lambda tensor, _: to(tensor, "meta"))
    with pytest.raises(ValueError, match=r"'obs/state' is torch.float64.*transform=.*float32"):
        SliceLoader(SliceDataset(store, 2), 2, device="mps").sample()
    cast = SliceDataset(store, 2, transform=lambda batch: batch["obs"]["state"].float())
    assert SliceLoader(cast, 2, device="mps").sample().is_meta


@needs_cuda
@pytest.mark.parametrize("pin_memory", [None, False])
def test_batches_reach_a_busy_gpu_unchanged(dataset, pin_memory, monkeypatch):
    monkeypatch.setattr("trajstore._train.loader._MIN_PREFETCH_SECONDS", -1)
    busy, held = torch.rand(4096, 4096, device="cuda"), []
    with torch.cuda.stream(torch.cuda.Stream()):
        for batch in SliceLoader(dataset, 4, num_batches=30, device="cuda", pin_memory=pin_memory):
            assert batch["obs"]["image"].is_cuda
            busy @ busy  # The clones run late, when the batch's own memory could be reused.
            held.append(map_tensors(torch.clone, batch))
    torch.cuda.synchronize()
    assert_same(map_tensors(torch.Tensor.cpu, held), expected(dataset))
