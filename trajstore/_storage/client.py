"""The fsspec file system behind a URL: one for each process, set up as its service needs."""

import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import unquote

from trajstore._system import REQUESTS, Lock
from trajstore.errors import UnsupportedError, needs_extra

EXTRAS = {
    "s3": "s3",
    "s3a": "s3",
    "gs": "gcs",
    "gcs": "gcs",
    "http": "http",
    "https": "http",
    "hf": "hf",
}
"""The service of each protocol, named as the extra that installs its client."""

_HARMLESS_OPTIONS = ("endpoint_url", "endpoint", "region_name", "project", "account_name")


@dataclass(eq=False, repr=False)
class Client:
    """What all places under one root share."""

    protocol: str
    options: dict[str, Any] = field(default_factory=dict)
    login: str = ""
    query: str = ""
    url: str = ""
    """The root as the user gave it."""
    ignores_ranges: bool = False
    _made: tuple[int, Any] | None = None
    _making: Lock = field(default_factory=Lock)

    def __reduce__(self) -> tuple[Any, ...]:
        return Client, (self.protocol, self.options, self.login, self.query, self.url)

    @property
    def fs(self) -> Any:
        """An async file system does not survive a fork, so each process makes its own."""
        with self._making:
            if self._made is None or self._made[0] != os.getpid():
                self._made = os.getpid(), self._connect()
            return self._made[1]

    def _connect(self) -> Any:
        import fsspec

        if self.protocol not in (*fsspec.available_protocols(), *fsspec.registry):
            raise UnsupportedError(f"fsspec knows no {self.protocol}:// URLs")
        options = {"use_listings_cache": False, **self.options}
        extra = EXTRAS.get(self.protocol, "all")
        with needs_extra(extra):
            if extra == "gcs":
                # gcsfs's default class also speaks gRPC, which crashes in a forked child.
                from gcsfs.core import GCSFileSystem

                return GCSFileSystem(**options)
            if extra == "hf":
                from trajstore._storage.hub import HubFileSystem

                return HubFileSystem(**options)
            if extra == "http":
                from aiohttp import ClientTimeout

                # Its default gives up on any download after five minutes.
                patient = {"timeout": ClientTimeout(sock_connect=30, sock_read=60)}
                options["client_kwargs"] = patient | options.get("client_kwargs", {})
                # A range of a compressed reply would count compressed bytes.
                options["headers"] = {"Accept-Encoding": "identity", **options.get("headers", {})}
                options["encoded"] = True
            elif extra == "s3":
                pool = {"max_pool_connections": REQUESTS}
                options["config_kwargs"] = pool | options.get("config_kwargs", {})
                options.setdefault("max_concurrency", 1)  # Or each read first asks for the size.
            else:  # The URL may name a host, a user or an account.
                kind = fsspec.get_filesystem_class(self.protocol)
                options = kind._get_kwargs_from_urls(self.url) | options
            return fsspec.filesystem(self.protocol, **options)

    def scrubbed(self, text: str) -> str:
        found = [self.login, *self.login.split(":"), self.query, *_texts(self.options)]
        found += [pair.partition("=")[2] for pair in self.query.split("&")]
        for secret in sorted({*found, *map(unquote, found)}, key=len, reverse=True):
            text = text.replace(secret, "***") if len(secret) > 3 else text
        return text


def _texts(options: Mapping[str, Any]) -> Iterator[str]:
    for key, value in options.items():
        if isinstance(value, Mapping):
            yield from _texts(value)
        elif isinstance(value, str) and key not in _HARMLESS_OPTIONS:
            yield from (value, value.rpartition(" ")[2])  # As in "Bearer <token>".
