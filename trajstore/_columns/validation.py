"""The checks of whole episodes, which `values` defines."""

from trajstore._columns.values import Validator, common_length

__all__ = ["Validator", "common_length"]
