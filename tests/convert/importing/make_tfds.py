"""Has TFDS itself write `tfds/`, and the values that it reads back, to `tfds/expected.json`.

It needs tensorflow and tensorflow-datasets, which the tests do not.
"""

import json
import shutil
import tempfile
from pathlib import Path

import numpy as np
import tensorflow as tf
import tensorflow_datasets as tfds
from tensorflow_datasets import features as f

STEP = {
    "observation": {
        "colour": f.Image(shape=(6, 8, 3), encoding_format="png"),
        "grey": f.Image(shape=(6, 8, 1)),
        "depth": f.Image(shape=(6, 8, 1), dtype=np.uint16, encoding_format="png"),
        "float_depth": f.Image(shape=(6, 8, 1), dtype=np.float32),
        "zlib": f.Tensor(shape=(2, 3), dtype=np.float32, encoding="zlib"),
        "bytes": f.Tensor(shape=(2,), dtype=np.float64, encoding="bytes"),
        "varying": f.Tensor(shape=(None, 2), dtype=np.int32, encoding="bytes"),
        "unknown": f.Tensor(shape=(None, None), dtype=np.float32, encoding="zlib"),
        "base/pose": f.Tensor(shape=(2,), dtype=np.float16),
        "words": f.Sequence(f.Text()),
        "ragged": f.Sequence(f.Tensor(shape=(2,), dtype=np.float32)),
        "deeper": f.Sequence(f.Sequence(np.int64)),
        "label": f.ClassLabel(num_classes=9),
    },
    "action": {
        "large": f.Scalar(np.uint64),
        "negative": f.Tensor(shape=(2,), dtype=np.int64),
        "double": f.Scalar(np.float64),
    },
    "instruction": f.Text(),
    **dict.fromkeys(["is_first", "is_last", "is_terminal"], np.bool_),
}


def step(episode, t, length):
    code, random = 10 * episode + t, np.random.default_rng([episode, t])
    return {
        "observation": {
            "colour": random.integers(256, size=(6, 8, 3), dtype=np.uint8),
            "grey": random.integers(256, size=(6, 8, 1), dtype=np.uint8),
            "depth": random.integers(65536, size=(6, 8, 1), dtype=np.uint16),
            "float_depth": random.random((6, 8, 1), np.float32),
            "zlib": random.random((2, 3), np.float32),
            "bytes": random.random(2),
            "varying": np.full((1 + t * episode, 2), -code, np.int32),
            "unknown": random.random((2, 2), np.float32),
            "base/pose": np.float16([code, 0.1]),
            "words": ["é"] * t,
            "ragged": np.full((t, 2), code, np.float32),
            "deeper": [[code] * n for n in range(t + 1)],
            "label": t,
        },
        "action": {"large": np.uint64(2**64 - 1 - code), "negative": [-code, 2**62], "double": 0.1},
        "instruction": f"step {code}",
        "is_first": t == 0,
        "is_last": t == length - 1,
        "is_terminal": t == length - 1 and episode == 0,
    }


class Rare(tfds.core.GeneratorBasedBuilder):
    VERSION = tfds.core.Version("1.0.0")

    def _info(self):
        metadata = {"id": np.int32, "matrix": f.Tensor(shape=(2, 2), dtype=np.float32)}
        features = {"steps": f.Dataset(STEP), "episode_metadata": metadata, "success": np.bool_}
        return tfds.core.DatasetInfo(builder=self, features=f.FeaturesDict(features))

    def _split_generators(self, _):
        return {"train": self._generate_examples()}

    def _generate_examples(self):
        for episode, length in enumerate([3, 2]):
            metadata = {"id": episode, "matrix": np.eye(2, dtype=np.float32)}
            steps = [step(episode, t, length) for t in range(length)]
            yield episode, {"steps": steps, "episode_metadata": metadata, "success": not episode}


def plain(value):
    if isinstance(value, tf.data.Dataset | list):
        return [plain(item) for item in value]
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    if isinstance(value, tf.RaggedTensor | tf.Tensor):
        is_ragged = isinstance(value, tf.RaggedTensor)
        return plain(value.to_list() if is_ragged else np.asarray(value).tolist())
    return value.decode() if isinstance(value, bytes) else value


if __name__ == "__main__":
    tfds.core.utils.gcs_utils._is_gcs_disabled = True  # Or it looks for the dataset online.
    with tempfile.TemporaryDirectory() as temporary:
        builder, folder = Rare(data_dir=temporary), Path(__file__).parent / "tfds"
        builder.download_and_prepare()
        shutil.copytree(builder.data_dir, folder, dirs_exist_ok=True)
        expected = plain(builder.as_dataset("train"))
    (folder / "expected.json").write_text(json.dumps(expected, separators=(",", ":")))
