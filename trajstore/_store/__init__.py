"""Stores and views: the public faces of reading and writing."""
