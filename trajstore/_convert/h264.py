"""Reads the few fields of H.264's headers that an import needs and FFmpeg does not tell.

A packet is a series of NAL units, and the low five bits of a unit's first byte are its type. The
fields have their names from section 7.3 of ITU-T H.264.
"""

from collections.abc import Iterator
from functools import lru_cache

HEAD_BYTES = 16
"""Enough of a slice's unit for its type and its frame's number."""

_SLICE, _IDR = 1, 5
_B_SLICES = (1, 6)
_HIGH_PROFILES = (44, 83, 86, 100, 110, 118, 122, 128, 134, 135, 138, 139, 244)
_CHROMA_444 = 3


class _Bits:
    """The fields of a unit, in order. Reading past its end raises a ValueError."""

    def __init__(self, unit: bytes) -> None:
        payload = unit[1:].replace(b"\0\0\3", b"\0\0")  # The 3 only prevents a start code.
        self._bits, self._at = "".join(f"{byte:08b}" for byte in payload), 0

    def fixed(self, size: int) -> int:
        first, self._at = self._at, self._at + size
        if self._at > len(self._bits):
            raise ValueError("the unit ends within its header")
        return int(self._bits[first : self._at], 2)

    def golomb(self) -> int:
        """An Exp-Golomb number: n zeros, and then n + 1 bits that hold the number plus 1."""
        zeros = self._bits.index("1", self._at) - self._at
        return self.fixed(2 * zeros + 1) - 1


def unit_heads(setup: bytes, data: bytes) -> Iterator[bytes]:
    """The first bytes of a packet's units, which follow their sizes or start codes."""
    if setup[:1] != b"\x01":
        yield from (unit[:HEAD_BYTES] for unit in data.split(b"\0\0\1")[1:] if unit)
        return
    width, at = (setup[4] & 3) + 1, 0
    while at + width < len(data):
        yield data[at + width : at + width + HEAD_BYTES]
        at += width + int.from_bytes(data[at : at + width])


def is_idr(unit: bytes) -> bool:
    """Whether a unit is a slice of a frame after which no earlier frame is needed."""
    return unit[0] & 31 == _IDR


def is_b_slice(unit: bytes) -> bool:
    """Whether a unit is the first slice of a B-frame."""
    if not unit or unit[0] & 31 != _SLICE:
        return False
    bits = _Bits(unit)
    try:
        return bits.golomb() == 0 and bits.golomb() in _B_SLICES  # first_mb_in_slice, slice_type
    except ValueError:
        return False  # Decoding names the damage.


class LossDetector:
    """Finds the frames that depend on a lost packet, which FFmpeg would make up unasked.

    `frame_num` rises by 1 after each frame that others may refer to, so a gap in it is a loss.
    """

    def __init__(self) -> None:
        self._previous: int | None = None
        self._has_loss = False

    def follows_loss(self, sequence: bytes, first_slice: bytes) -> bool:
        """For each frame in turn: whether a packet was lost since the last IDR frame.

        `sequence` is the unit of the latest sequence parameter set.
        """
        if is_idr(first_slice):
            self._previous, self._has_loss = 0, False
        elif self._previous is not None and not self._has_loss:
            try:
                number, modulus = _frame_number(sequence, first_slice)
            except ValueError:
                return False  # Decoding names the damage.
            self._has_loss = (number - self._previous) % modulus > 1
            if first_slice[0] & 0x60:  # nal_ref_idc
                self._previous = number
        return self._has_loss


def _frame_number(sequence: bytes, first_slice: bytes) -> tuple[int, int]:
    """A slice's `frame_num`, and the number at which that wraps around."""
    size, has_planes = _frame_number_format(sequence)
    bits = _Bits(first_slice)
    for _ in ("first_mb_in_slice", "slice_type", "pic_parameter_set_id"):
        bits.golomb()
    if has_planes:
        bits.fixed(2)  # colour_plane_id
    return bits.fixed(size), 1 << size


@lru_cache(16)
def _frame_number_format(sequence: bytes) -> tuple[int, bool]:
    """From a sequence parameter set: the bits of `frame_num`, and `separate_colour_plane_flag`."""
    bits, has_planes = _Bits(sequence), False
    profile = bits.fixed(8)
    bits.fixed(16)  # The constraints and the level.
    bits.golomb()  # seq_parameter_set_id
    if profile in _HIGH_PROFILES:
        is_444 = bits.golomb() == _CHROMA_444
        has_planes = is_444 and bool(bits.fixed(1))
        for _ in ("bit_depth_luma_minus8", "bit_depth_chroma_minus8"):
            bits.golomb()
        bits.fixed(1)  # qpprime_y_zero_transform_bypass_flag
        if bits.fixed(1):  # seq_scaling_matrix_present_flag
            _skip_scaling_lists(bits, [16] * 6 + [64] * (6 if is_444 else 2))
    return bits.golomb() + 4, has_planes


def _skip_scaling_lists(bits: _Bits, sizes: list[int]) -> None:
    for size in sizes:
        scale = 8
        for _ in range(size * bits.fixed(1)):
            code = bits.golomb()  # The signed change is 0, 1, -1, 2, -2 and so on.
            scale = (scale + ((code + 1) // 2 if code % 2 else -code // 2)) % 256
            if not scale:  # The rest of the list repeats.
                break
