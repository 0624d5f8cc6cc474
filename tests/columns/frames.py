"""Frames into which their (episode, step) is drawn, so that a wrong one cannot pass."""

import numpy as np

import trajstore

BITS = 24


def drawn(tag, steps):
    """`[N, 16, 96, 3]`: a stripe for each bit of the frame's number."""
    bits = (number(tag, steps)[:, None] >> np.arange(BITS)) & 1
    stripes = (255 * bits).astype(np.uint8).repeat(4, axis=1)
    return np.broadcast_to(stripes[:, None, :, None], (len(bits), 16, 4 * BITS, 3))


def number(tag, steps):
    return np.asarray(tag) * 200_000 + np.asarray(steps, np.int64)


def read(frames):
    """The numbers in frames `[..., height, width, 3]` of any size."""
    frames = np.asarray(frames)
    middles = (2 * np.arange(BITS) + 1) * frames.shape[-2] // (2 * BITS)
    row = frames[..., frames.shape[-3] // 2, :, 1]
    return ((row[..., middles] > 127) << np.arange(BITS)).sum(-1)


def episode(tag, length):
    frames = drawn(tag, range(length + 1))
    steps = {"camera": frames[:-1], "number": number(tag, range(length))}
    return trajstore.Episode(steps, {"camera": frames[-1]}, {"tag": tag})


def recorded(path, lengths, encoding=None, **options):
    encodings = {"camera": encoding or trajstore.Video()}
    store = trajstore.open(path, "x", encodings=encodings, **options)
    for tag, length in enumerate(lengths):
        store.append(episode(tag, length))
    return store


def assert_own(view):
    for stored in view:
        assert read(stored["camera"]).tolist() == stored["number"].tolist()
        assert read(stored.final["camera"]) == stored["number"][-1] + 1


def psnr(frames, others):
    error = np.mean((np.asarray(frames, np.float64) - others) ** 2)
    return 10 * np.log10(255**2 / max(error, 1e-9))


def scene(length, height, width):
    """Smooth colours that move, as a camera sees them."""
    t, y, x = np.ogrid[:length, :height, :width]
    waves = [np.sin((x + 2 * t) / 19 + phase) * np.cos(y / 23 - phase) for phase in (0, 0.6, 1.4)]
    return (128 + 90 * np.stack(waves, axis=-1)).astype(np.uint8)
