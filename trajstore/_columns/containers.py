"""The two functions of `cells` by which an importer recognises a table."""

from trajstore._columns.cells import column_names, is_a

__all__ = ["column_names", "is_a"]
