"""CRC32C, of any contiguous buffer."""

from typing import Any

import google_crc32c
import numpy as np


def crc32c(data: Any, before: int = 0) -> int:
    """The checksum of `data`, or of it and earlier bytes whose checksum is `before`."""
    # google-crc32c 1.7 refuses a memoryview or a bytearray, but takes an array over the same bytes.
    checksum: int = google_crc32c.extend(before, np.frombuffer(data, np.uint8))
    return checksum
