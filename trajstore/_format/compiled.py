"""Loads the compiled gather, if the install could build it, and gives it `zstandard`'s libzstd."""

import os
from importlib.util import find_spec

_ZSTD_FUNCTIONS = (
    "ZSTD_createDCtx",
    "ZSTD_freeDCtx",
    "ZSTD_createDDict",
    "ZSTD_freeDDict",
    "ZSTD_getFrameContentSize",
    "ZSTD_decompress_usingDDict",
)

_IS_BUILT = find_spec("trajstore._format._native") is not None
IN_USE = _IS_BUILT and os.environ.get("TRAJSTORE_COMPILED") != "0"

if IN_USE:
    from zstandard.backend_cffi import ffi, lib  # type: ignore[attr-defined]

    from trajstore._format import _native

    _native.use_zstd(*(int(ffi.cast("size_t", ffi.addressof(lib, x))) for x in _ZSTD_FUNCTIONS))

__all__ = ["IN_USE", "_native"]
