"""The `Normalize` of `_batching`, for tensors too. Checkpoints pickle it by this module's name."""

from typing import Any

import torch

from trajstore._train import normalize


class Normalize(normalize.Normalize):
    __doc__ = normalize.Normalize.__doc__

    def _factors(self, name: str, like: Any) -> list[Any]:
        if not isinstance(like, torch.Tensor):
            return super()._factors(name, like)
        dtype = torch.promote_types(like.dtype, torch.float32)
        return [
            torch.as_tensor(factor, dtype=dtype, device=like.device)
            for factor in self._columns[name]
        ]

    def _cast(self, values: Any, dtype: Any) -> Any:
        return (
            values.to(dtype) if isinstance(values, torch.Tensor) else super()._cast(values, dtype)
        )
