"""A local path or an fsspec URL, read with retries and shown without its credentials."""

import errno
import io
import logging
import os
import posixpath
import random
import re
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import IO, Any, TypeVar
from urllib.parse import quote, unquote

from trajstore._storage import client
from trajstore._storage.client import EXTRAS, Client, Reply
from trajstore.errors import ArgumentError, ArgumentTypeError, Error, NotAllowedError, StorageError

Result = TypeVar("Result")
PathLike = str | os.PathLike[str]
Options = Mapping[str, Any] | None

ATTEMPTS = 6
FIRST_PAUSE = 0.2
"""The seconds before the first retry. The pause doubles with each attempt."""
LONGEST_PAUSE = 600
"""A server may ask for a pause of this many seconds. The Hub asks for up to 300."""

_URL = re.compile(r"([a-zA-Z][\w+.-]+)://(?:([^/]*)@)?(.*)", re.DOTALL)  # One letter is a drive.
_BUFFER_BYTES = 1 << 18
_AZURE = ("abfs", "abfss", "az")

logger = logging.getLogger("trajstore")


@dataclass(frozen=True, repr=False)
class Location:
    """A file or folder. Its `str` and `repr` never show a credential, but its pickle has them."""

    path: str
    _client: Client

    @classmethod
    def of(
        cls, location: PathLike, options: Options = None, defaults: Options = None
    ) -> "Location":
        """Parse a path or URL. `options` are fsspec's, or a mapping from protocols to those."""
        if not isinstance(location, str | os.PathLike):
            raise ArgumentTypeError(f"the path must be a str or PathLike, not {location!r}")
        if not isinstance(options, Mapping | None):
            raise ArgumentTypeError(
                f"storage_options must be a mapping, not a {type(options).__name__}"
            )
        text = os.fsdecode(location).removeprefix("file://")
        if not (url := _URL.fullmatch(text)):
            return cls(_absolute(text), Client("file"))
        protocol, login, path, query = url[1], url[2] or "", url[3], ""
        if protocol in ("http", "https"):
            path, _, query = path.partition("?")
            path = unquote(path)
        elif login and protocol in EXTRAS:
            raise ArgumentError(
                f"give the credentials for {protocol}:// in storage_options, not in the URL"
            )
        elif login and protocol in _AZURE:  # Azure puts the container before the @.
            login, path = "", f"{login}@{path}"
        if options and options.keys() <= {protocol, *EXTRAS}:
            options = options.get(protocol)
        options = {**(defaults or {}), **(options or {})}
        return cls(path.rstrip("/"), Client(protocol, options, login, query, text))

    @classmethod
    def placeholder(cls, description: str) -> "Location":
        """A placeholder that names data which is in no file, for error messages."""
        return cls(description, Client("file"))

    def __repr__(self) -> str:
        return self.path if self.is_local else f"{self.protocol}://{self.path}"

    def __truediv__(self, name: str) -> "Location":
        parts = name.replace(os.sep, "/").split("/")
        if (name and not parts[0]) or ".." in parts:
            raise NotAllowedError(f"{self} names the file {name!r}, which lies outside it")
        return replace(self, path=f"{self.path.rstrip('/')}/{name}".rstrip("/"))

    @property
    def name(self) -> str:
        return posixpath.basename(self.path)

    @property
    def parent(self) -> "Location":
        paths = os.path if self.is_local else posixpath  # The root of a drive keeps its slash.
        return replace(self, path=paths.dirname(self.path))

    @property
    def protocol(self) -> str:
        return self._client.protocol

    @property
    def service(self) -> str | None:
        """One of "s3", "gcs", "http" and "hf", or None for any other."""
        return EXTRAS.get(self.protocol)

    @property
    def is_local(self) -> bool:
        return self.protocol == "file"

    @property
    def is_web(self) -> bool:
        return self.service == "http"

    @property
    def fs(self) -> Any:
        return self._client.fs

    @property
    def address(self) -> str:
        """The path or URL to pass to `fs`. It may hold credentials."""
        if self.is_local:
            return self.path
        login, query = self._client.login, self._client.query
        host, slash, path = self.path.partition("/")
        path = quote(path) if self.is_web else path
        authority = f"{login}@{host}" if login else host
        url = f"{self.protocol}://{authority}{slash}{path}"
        return f"{url}?{query}" if query else url

    @property
    def public_options(self) -> dict[str, Any]:
        """The storage options that may be written to a file."""
        return client.public_options(self.protocol, self._client.options)

    @property
    def ignores_ranges(self) -> bool:
        """Whether the server has been seen to send a whole file when asked for a part."""
        return self._client.ignores_ranges

    def attempt(self, call: Callable[[Any, str], Result], attempts: int | None = None) -> Result:
        """Return `call(fs, address)`, retrying after a transient error."""
        attempts_left = 1 if self.is_local else attempts or ATTEMPTS
        pause = FIRST_PAUSE
        while True:
            try:
                return call(self.fs, self.address)
            except Error:
                raise
            except Exception as error:
                # fsspec wraps the error of any failed HEAD request in a FileNotFoundError.
                may_be_wrapped = self.is_web and isinstance(error, FileNotFoundError)
                cause = (error.__cause__ or error) if may_be_wrapped else error
                failure, is_transient = self._translate(cause)
                asked = client.retry_after(cause)
            attempts_left -= 1
            if asked > LONGEST_PAUSE:
                raise StorageError(f"{failure}: it asks for a pause of {asked:,.0f} seconds")
            if not is_transient or not attempts_left:
                # Outside the `except`, so that the client's error and its secrets are not chained.
                raise failure
            if asked:
                logger.warning("waiting %.0f s to reach %s, as its server asks", asked, self)
            time.sleep(asked + pause * random.SystemRandom().uniform(0.5, 1))
            pause *= 2

    def _translate(self, error: BaseException) -> tuple[OSError, bool]:
        """The error to raise for a client's error, and whether to try again."""
        if client.is_not_found(error):
            return FileNotFoundError(errno.ENOENT, "No such file", repr(self)), False
        cause = self._client.redact(f"{type(error).__name__}: {error}")
        if client.is_access_denied(error):
            return NotAllowedError(f"access to {self} was refused ({cause})"), False
        return StorageError(f"could not reach {self} ({cause})"), client.is_transient(error)

    def read(self) -> bytes:
        if self.is_local:
            with self.open() as file:
                return file.read()
        return bytes(self.attempt(lambda fs, address: fs.cat_file(address)))

    def read_start(self, size: int) -> bytes:
        """The first `size` bytes. A server may send more."""
        return self._fetch_range(0, size)[1]

    def request_ranges(self, ranges: Sequence[tuple[str, int, int]]) -> dict[int, Reply]:
        """`Client.request_ranges`, for each (name, offset, size) in this folder."""
        addresses = {name: (self / name).address for name in {name for name, _, _ in ranges}}
        requests = [(addresses[name], offset, size) for name, offset, size in ranges]
        return self.attempt(lambda *_: self._client.request_ranges(requests))

    def read_range(self, start: int, size: int, reply: Reply | None = None) -> bytes:
        """`size` bytes from `start` on, or fewer if the file ends before.

        A `reply` from `request_ranges` counts as the first attempt.
        """
        first, data = self._fetch_range(start, size, reply)
        return data[start - first : start - first + size]

    def _fetch_range(self, start: int, size: int, reply: Reply | None = None) -> tuple[int, bytes]:
        """Fetch a range. Returns the reply's offset in the file, and its bytes.

        A server that ignores ranges sends the whole file, which may be more than the range.
        """
        unused = [] if reply is None else [reply]

        def request(fs: Any, address: str) -> bytes:
            outcome = (
                unused.pop() if unused else fs.cat_file(address, start=start, end=start + size)
            )
            if isinstance(outcome, Exception):
                raise outcome
            return bytes(outcome)

        def fetch_whole(fs: Any, address: str) -> tuple[int, bytes]:
            """Fetch the whole file from a server that gives no size, as when it compresses."""
            return 0, bytes(fs.cat_file(address))

        def fetch(fs: Any, address: str) -> tuple[int, bytes]:
            try:
                data = request(fs, address)
            except Exception as error:
                if not client.is_range_error(error):
                    raise
                if (total := fs.size(address)) is None:
                    self._client.ignores_ranges = True
                    return fetch_whole(fs, address)
                if start < total:
                    raise
                return start, b""
            if len(data) == size:
                return start, data
            if len(data) > size and start == 0:
                self._client.ignores_ranges = True
                return 0, data
            if (total := fs.size(address)) is None:
                self._client.ignores_ranges |= len(data) > size
                return fetch_whole(fs, address)
            if len(data) == total:
                self._client.ignores_ranges |= start > 0 or total > size
                return 0, data
            if len(data) != max(0, min(size, total - start)):
                raise OSError(f"a reply had {len(data):,} bytes, not {size:,}")
            return start, data

        return self.attempt(fetch) if size else (start, b"")

    def open(self) -> IO[bytes]:
        """Open the file for reading and seeking."""
        if self.is_local:
            return open(self.path, "rb")
        size = self.attempt(lambda fs, address: fs.size(address))
        if size is None:  # The server does not say.
            return io.BytesIO(self.read())
        from fsspec.spec import AbstractBufferedFile

        source = _RangeSource(self, size)
        file = AbstractBufferedFile(source, repr(self), size=size, cache_type="none")
        file.name = repr(self)  # Libraries put it in their errors, and FFmpeg reads its suffix.
        return io.BufferedReader(file, _BUFFER_BYTES)

    def is_folder(self) -> bool:
        return os.path.isdir(self.path) if self.is_local else bool(self.names())

    def exists(self) -> bool:
        if self.is_local:
            return os.path.exists(self.path)
        try:
            self.attempt(lambda fs, address: fs.info(address))
        except FileNotFoundError:
            return False
        return True

    def names(self) -> list[str]:
        """The sorted names in a folder, listed afresh. A missing folder, or a file, has none."""

        def list_names(fs: Any, address: str) -> list[str]:
            folder = f"{address}/" if self.is_web and not self._client.query else address
            if self.is_web and "html" not in fs.info(folder).get("mimetype", ""):
                return []  # fsspec would download the whole file to look for links.
            own_path = fs._strip_protocol(address).rstrip("/")
            paths = (path.rstrip("/") for path in fs.ls(folder, detail=False))
            names = {posixpath.basename(path) for path in paths if path != own_path}
            return sorted(map(unquote, names) if self.is_web else names)

        if self.is_local and not self.is_folder():
            return []
        try:
            return sorted(os.listdir(self.path)) if self.is_local else self.attempt(list_names)
        except FileNotFoundError:
            return []


class _RangeSource:
    """The file system behind `Location.open`: fsspec's buffered file calls only `cat_file`.

    It keeps the last reply, so that a server which ignores ranges sends the file only once.
    """

    def __init__(self, location: Location, size: int) -> None:
        self._location, self._size = location, size
        self._offset, self._reply = 0, b""

    def cat_file(self, path: str, start: int, end: int) -> bytes:
        end = min(end, self._size)
        if start < self._offset or end > self._offset + len(self._reply):
            self._offset, self._reply = self._location._fetch_range(start, end - start)
        return self._reply[start - self._offset : end - self._offset]


def _absolute(path: str) -> str:
    """The absolute path with forward slashes, which Windows accepts too."""
    if os.sep == "\\":
        path = re.sub(r"^/(?=[a-zA-Z]:)", "", path)  # What is left of file:///C:/folder.
    return os.path.abspath(os.path.expanduser(path)).replace(os.sep, "/")
