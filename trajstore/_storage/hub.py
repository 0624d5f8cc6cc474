"""The Hugging Face Hub, read as it is now and with few requests."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from huggingface_hub import HfFileSystem, constants, get_session
from huggingface_hub.errors import GatedRepoError, RepositoryNotFoundError, RevisionNotFoundError
from huggingface_hub.utils import build_hf_headers, hf_raise_for_status  # type: ignore[attr-defined]

from trajstore.errors import NotAllowedError, StorageError

_LOG_IN = "run `hf auth login`, set HF_TOKEN, or give a token in storage_options"


class HubFileSystem(HfFileSystem):
    """`HfFileSystem` answers from listings that it keeps for good, whatever it is told.

    So it misses a file that was pushed later, and cuts a changed one to its old size. This one
    consults them only in `info`, for importers, and they last only as long as the instance.
    """

    cachable = False

    def cat_file(self, path: str, start: int | None = None, end: int | None = None) -> bytes:
        """One request, and no listing. A range has both its ends."""
        headers = build_hf_headers(token=self.token) | {"Accept-Encoding": "identity"}
        if end is not None:
            headers["Range"] = f"bytes={start}-{end - 1}"
        with _explained(path):
            timeout = constants.HF_HUB_DOWNLOAD_TIMEOUT
            reply = get_session().get(self.url(path), headers=headers, timeout=timeout)
            hf_raise_for_status(reply)
        return reply.content

    def isdir(self, path: str) -> bool:
        """Only `url` asks, and only of files. Finding out would take a listing."""
        return False

    def ls(self, path: str, *args: Any, **options: Any) -> Any:
        options["refresh"] = True
        with _explained(path):
            return super().ls(path, *args, **options)

    def info(self, path: str, *args: Any, **options: Any) -> Any:
        with _explained(path):
            return super().info(path, *args, **options)

    def size(self, path: str) -> Any:
        try:
            return self.info(path)["size"]
        except FileNotFoundError:  # It may be newer than the listing.
            return self.info(path, refresh=True)["size"]


@contextmanager
def _explained(path: str) -> Iterator[None]:
    """`HfFileSystem` calls a repository that it may not read, or a revision, a missing file."""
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
