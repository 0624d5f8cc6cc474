"""How large a batch may be. Within these limits, no arithmetic on steps leaves int64."""

from trajstore._arrays import memory_limit
from trajstore.errors import TooLargeError

MAX_LENGTH = 10_000_000
MAX_NUM_OFFSETS = 1_000_000
MAX_OFFSET = 1 << 48  # No episode has more steps.
MAX_WORLD_SIZE = 1 << 31

_SURELY_FITS = 64 << 20  # Asking the system would cost a small batch more than its gather.


def check_fits(
    slices: int,
    slice_bytes: int,
    advice: str = "Lower batch_size or length, or select fewer columns",
) -> None:
    size = slices * slice_bytes
    if size > _SURELY_FITS and size > memory_limit():
        raise TooLargeError(
            f"{slices:,} slices of about {slice_bytes:,} bytes each do not fit in this machine's "
            f"{memory_limit() / 1e9:,.1f} GB of memory. {advice}"
        )
