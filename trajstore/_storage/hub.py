"""A file system for the Hugging Face Hub that sees new pushes and makes few requests."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from huggingface_hub import HfFileSystem, constants, get_session
from huggingface_hub.errors import GatedRepoError, RepositoryNotFoundError, RevisionNotFoundError
from huggingface_hub.utils import build_hf_headers, hf_raise_for_status  # type: ignore[attr-defined]

from trajstore.errors import NotAllowedError, StorageError

_LOG_IN = "run `hf auth login`, set HF_TOKEN, or give a token in storage_options"


class HubFileSystem(HfFileSystem):
    """An `HfFileSystem` that does not rely on cached listings.

    `HfFileSystem` keeps its listings forever, whatever its options say. So it misses a file that
    was pushed later, and cuts a changed one to its old size. This class uses cached listings only
    in `info`, for importers, and they last only as long as the instance.
    """

    cachable = False

    def cat_file(self, path: str, start: int | None = None, end: int | None = None) -> bytes:
        """Read with one request and no listing. Give both `start` and `end`, or neither."""
        headers = build_hf_headers(token=self.token) | {"Accept-Encoding": "identity"}
        if end is not None:
            headers["Range"] = f"bytes={start}-{end - 1}"
        with _explain_errors(path):
            timeout = constants.HF_HUB_DOWNLOAD_TIMEOUT
            reply = get_session().get(self.url(path), headers=headers, timeout=timeout)
            hf_raise_for_status(reply)
        return reply.content

    def isdir(self, path: str) -> bool:
        """Always False, which saves a listing. Only `url` calls this, and only for files."""
        return False

    def ls(self, path: str, *args: Any, **options: Any) -> Any:
        options["refresh"] = True
        with _explain_errors(path):
            return super().ls(path, *args, **options)

    def info(self, path: str, *args: Any, **options: Any) -> Any:
        with _explain_errors(path):
            return super().info(path, *args, **options)

    def size(self, path: str) -> Any:
        try:
            return self.info(path)["size"]
        except FileNotFoundError:  # The file may be newer than the listing.
            return self.info(path, refresh=True)["size"]


@contextmanager
def _explain_errors(path: str) -> Iterator[None]:
    """Name a closed repository or an unknown revision. `HfFileSystem` reports a missing file."""
    try:
        yield
    except Exception as error:
        cause = error.__cause__ if isinstance(error, FileNotFoundError) else error
        if isinstance(cause, GatedRepoError):
            raise NotAllowedError(
                f"{path} is in a gated repository. Ask for access on its page of the Hub, and "
                f"then {_LOG_IN}"
            ) from None
        if isinstance(cause, RepositoryNotFoundError):
            raise NotAllowedError(
                f"the repository of {path} is private or does not exist; the Hub does not say "
                f"which. For a private one, {_LOG_IN}"
            ) from None
        if isinstance(cause, RevisionNotFoundError):
            raise StorageError(f"the repository of {path} has no such revision") from None
        raise
