"""Pieces and commits: which rows of which segment belong to which episode."""
