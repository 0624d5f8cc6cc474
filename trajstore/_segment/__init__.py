"""Rows, chunks and bytes: what columns hold, and the immutable files that hold them."""
