import pytest


@pytest.fixture
def lerobot(tmp_path, monkeypatch):
    """Opens a folder with the real LeRobot: offline, and with its caches in `tmp_path`."""
    pytest.importorskip("lerobot.datasets.storage")
    import datasets
    import huggingface_hub
    from lerobot.datasets import LeRobotDataset

    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "datasets-cache")
    return lambda root, **keywords: LeRobotDataset("test/export", root=root, **keywords)
