"""Moving small inputs to a device without waiting for it."""

from typing import Any

import numpy as np
import torch
from torch import Tensor


def staged(values: Any, device: torch.device, dtype: Any = None) -> Tensor:
    """Returns a host tensor to copy from. Unless it is pinned, CUDA waits for all earlier work before the copy."""
    array = np.asarray(values, dtype)
    tensor = torch.from_numpy(array if array.flags.writeable else array.copy())  # torch has no read-only tensors
    return tensor.pin_memory() if device.type == "cuda" else tensor


def upload(values: Any, device: torch.device, dtype: Any = None) -> Tensor:
    return staged(values, device, dtype).to(device, non_blocking=device.type == "cuda")


def overwrite(target: Tensor, values: Any) -> None:
    """Fills the front of a buffer whose address a graph has recorded."""
    target[: len(values)].copy_(staged(values, target.device), non_blocking=target.is_cuda)


def is_free_to_read(tensor: Tensor) -> bool:
    return tensor.device.type == "cpu"
