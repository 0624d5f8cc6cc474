"""The fsspec file system behind a URL, and what its errors mean."""

import os
import re
import sys
import time
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from email.utils import mktime_tz, parsedate_tz
from typing import Any
from urllib.parse import unquote

from trajstore._system import REQUESTS, Lock, at_fork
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

Reply = bytes | Exception
"""What a request gave."""

_PUBLIC_OPTIONS = ("endpoint_url", "endpoint", "region_name", "project", "account_name")


def _forget_event_loop() -> None:
    """fsspec 2025.3 keeps its event loop in a forked child, where no thread runs it."""
    if asyn := sys.modules.get("fsspec.asyn"):
        asyn.reset_lock()


at_fork(after_in_child=_forget_event_loop)


@dataclass(eq=False, repr=False)
class Client:
    """The file system and the credentials that all locations under one root share."""

    protocol: str
    options: dict[str, Any] = field(default_factory=dict)
    login: str = ""
    query: str = ""
    url: str = ""
    """The root as the user gave it."""
    ignores_ranges: bool = False
    _connection: tuple[int, Any] | None = None
    """The id of the process that made the file system, and the file system."""
    _lock: Lock = field(default_factory=Lock)

    def __reduce__(self) -> tuple[Any, ...]:
        return Client, (self.protocol, self.options, self.login, self.query, self.url)

    @property
    def fs(self) -> Any:
        """The file system. Each process makes its own, as an async one does not survive a fork."""
        with self._lock:
            if self._connection is None or self._connection[0] != os.getpid():
                self._connection = os.getpid(), self._connect()
            return self._connection[1]

    def _connect(self) -> Any:
        import fsspec

        if self.protocol not in (*fsspec.available_protocols(), *fsspec.registry):
            raise UnsupportedError(f"fsspec knows no {self.protocol}:// URLs")
        options = {"use_listings_cache": False, **self.options}
        service = EXTRAS.get(self.protocol, "all")
        with needs_extra(service):
            if service == "gcs":
                # gcsfs's default class also speaks gRPC, which crashes in a forked child.
                from gcsfs.core import GCSFileSystem

                hook = {"raise_for_status": _raise_if_google_refuses}
                options["session_kwargs"] = hook | (options.get("session_kwargs") or {})
                return GCSFileSystem(**options)
            if service == "hf":
                from trajstore._storage.hub import HubFileSystem

                return HubFileSystem(**options)
            if service == "http":
                from aiohttp import ClientTimeout

                # aiohttp's default gives up on any download after five minutes.
                timeout = {"timeout": ClientTimeout(sock_connect=30, sock_read=60)}
                options["client_kwargs"] = timeout | options.get("client_kwargs", {})
                # A range of a compressed reply would count compressed bytes.
                options["headers"] = {"Accept-Encoding": "identity", **options.get("headers", {})}
                options["encoded"] = True
            elif service == "s3":
                pool = {"max_pool_connections": REQUESTS}
                options["config_kwargs"] = pool | options.get("config_kwargs", {})
                # With more than one, s3fs asks for the file's size before each read.
                options.setdefault("max_concurrency", 1)
            else:  # The URL may name a host, a user or an account.
                fs_class = fsspec.get_filesystem_class(self.protocol)
                options = fs_class._get_kwargs_from_urls(self.url) | options
            return fsspec.filesystem(self.protocol, **options)

    def request_ranges(self, ranges: Sequence[tuple[str, int, int]]) -> dict[int, Reply]:
        """Ask once for each (address, offset, size), all on fsspec's event loop.

        That takes much less CPU than a thread for each. Returns the replies by position. It asks
        no further after an error, and not at all if the file system has no event loop.
        """
        import asyncio

        from fsspec.asyn import sync

        fs = self.fs
        # HTTP has no way to ask for an empty range.
        waiting = deque((at, wanted) for at, wanted in enumerate(ranges) if wanted[2])
        replies: dict[int, Reply] = {}

        async def request_in_turn() -> None:
            while waiting:
                position, (address, offset, size) = waiting.popleft()
                try:
                    replies[position] = await fs._cat_file(address, start=offset, end=offset + size)
                except Exception as error:
                    replies[position] = error
                    waiting.clear()

        async def request_all() -> None:
            await asyncio.gather(*(request_in_turn() for _ in range(min(REQUESTS, len(ranges)))))

        try:
            if fs.async_impl:
                sync(fs.loop, request_all)
        finally:
            waiting.clear()  # After Ctrl-C, the event loop would go on asking.
        return replies

    def redact(self, text: str) -> str:
        """`text` with `***` in place of each credential of the URL and the options."""
        secrets = [self.login, *self.login.split(":"), self.query, *_secret_values(self.options)]
        secrets += [pair.partition("=")[2] for pair in self.query.split("&")]
        for secret in sorted({*secrets, *map(unquote, secrets)}, key=len, reverse=True):
            if len(secret) > 3:
                text = text.replace(secret, "***")
        return text


def public_options(protocol: str, options: Mapping[str, Any]) -> dict[str, Any]:
    """The options that hold no credential, and cannot send one elsewhere.

    S3 only signs its requests, but the other services send the token itself to their endpoint.
    """
    is_s3 = EXTRAS.get(protocol) == "s3"
    names = [name for name in _PUBLIC_OPTIONS if is_s3 or not name.startswith("endpoint")]
    found: dict[str, Any] = {}
    for key, value in options.items():
        is_plain = key in names and isinstance(value, str) and not re.search("[@?]", value)
        if is_plain or (key, value) in (("anon", True), ("token", "anon")):
            found[key] = value
        elif key == "client_kwargs" and is_s3 and value:
            found[key] = public_options(protocol, value)
    return found


def _secret_values(options: Mapping[str, Any]) -> Iterator[str]:
    for key, value in options.items():
        if isinstance(value, Mapping):
            yield from _secret_values(value)
        elif isinstance(value, str) and key not in _PUBLIC_OPTIONS:
            yield from (value, value.rpartition(" ")[2])  # As in "Bearer <token>".


async def _raise_if_google_refuses(response: Any) -> None:
    """Raise gcsfs's error for a 403 as a `PermissionError`. gcsfs itself gives it no status."""
    from gcsfs.retry import validate_response

    if response.status == 403:
        body = await response.read()
        try:
            validate_response(response.status, body, response.url.path)
        except OSError as error:
            raise PermissionError(*error.args) from None


def is_not_found(error: BaseException) -> bool:
    return _status(error) == 404 or isinstance(error, FileNotFoundError | NotADirectoryError)


def is_access_denied(error: BaseException) -> bool:
    return _status(error) in (401, 403) or isinstance(error, PermissionError)


def is_transient(error: BaseException) -> bool:
    """Whether the same request could succeed later."""
    if isinstance(error, TypeError | ValueError | NotImplementedError | FileExistsError):
        return False
    # Each cloud's library has its own class for missing credentials, and they share no base.
    lacks_credentials = "Credentials" in type(error).__name__
    return _status(error) not in (400, 412, 416) and not lacks_credentials


def is_range_error(error: BaseException | None) -> bool:
    """Whether a range began past the file's end, or was cut out of a compressed reply.

    s3fs and aiohttp wrap the error that says so, and so the whole chain of causes is searched.
    """
    aiohttp_errors = sys.modules.get("aiohttp.http_exceptions")  # aiohttp is optional.
    while error is not None:
        if 416 in (_status(error), _s3_status(error)):
            return True
        if aiohttp_errors and isinstance(error, aiohttp_errors.ContentEncodingError):
            return True
        error = error.__cause__
    return False


def retry_after(error: BaseException) -> float:
    """The seconds that a busy or rate-limiting server asks us to wait, or 0."""
    headers = getattr(getattr(error, "response", error), "headers", None)
    if _status(error) not in (429, 503) or not headers:
        return 0
    # In the Hub's header, `r` is the requests that remain, and `t` the seconds until more do.
    if window := re.search(r";\s*r=0\s*;\s*t=([0-9]+)", headers.get("RateLimit", "")):
        return float(window[1])
    after = headers.get("Retry-After", "").strip()
    if after.isdecimal():
        return float(after)
    date = parsedate_tz(after)
    return max(0, mktime_tz(date) - time.time()) if date else 0


def _status(error: BaseException) -> object:
    """The HTTP status, wherever aiohttp, gcsfs or the Hub's client keeps it."""
    response = getattr(error, "response", None)
    return (
        getattr(error, "status", None)
        or getattr(error, "code", None)
        or getattr(response, "status_code", None)
    )


def _s3_status(error: BaseException) -> object:
    """The HTTP status of an error of botocore, whose `response` is a dict."""
    response = getattr(error, "response", None)
    if not isinstance(response, dict):
        return None
    return response.get("ResponseMetadata", {}).get("HTTPStatusCode")
