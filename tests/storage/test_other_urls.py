"""URLs whose host and user mean something to their file system."""

import pickle
from urllib.parse import urlsplit

import fsspec
import pytest
from fsspec.registry import _registry

import trajstore
from tests.episodes import filled, inventory


@pytest.fixture(autouse=True)
def azure(tmp_path, monkeypatch):
    class Azure(fsspec.AbstractFileSystem):
        """Reads a URL as adlfs does. The test's folder holds `account/container/...`."""

        cachable = False

        def __init__(self, account_name, **options):
            super().__init__(**options)
            self.root = tmp_path / account_name

        @staticmethod
        def _get_kwargs_from_urls(url):
            account, dot, _ = urlsplit(url).hostname.partition(".dfs.core.windows.net")
            return {"account_name": account} if dot else {}

        @classmethod
        def _strip_protocol(cls, url):
            parts = urlsplit(url)
            host = "" if ".dfs." in parts.netloc else parts.netloc
            return f"{parts.username or host}{parts.path}".lstrip("/")

        def ls(self, url, detail):
            return [x.name for x in (self.root / self._strip_protocol(url)).iterdir()]

        def cat_file(self, url, start=None, end=None):
            return (self.root / self._strip_protocol(url)).read_bytes()[start:end]

    monkeypatch.setitem(_registry, "abfss", Azure)


@pytest.mark.parametrize(
    ("url", "options"),
    [
        ("abfss://box@robots.dfs.core.windows.net/runs/x.traj", None),
        ("abfss://robots.dfs.core.windows.net/box/runs/x.traj", None),
        ("abfss://box/runs/x.traj", {"abfss": {"account_name": "robots"}}),
    ],
)
def test_an_azure_url_keeps_its_account_and_container(tmp_path, url, options):
    expected = inventory(filled(tmp_path / "robots/box/runs/x.traj", [3, 5]))
    store = trajstore.open(url, storage_options=options)
    assert store.path == url
    assert inventory(store) == inventory(pickle.loads(pickle.dumps(store))) == expected
