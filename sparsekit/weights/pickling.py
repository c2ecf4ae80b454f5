"""What a pickle holds of a weight: its values, or its codes and scales."""

import torch
from torch import Tensor

from ..errors import InvalidValueError
from ..host.modes import unwatched
from .formats.quantized import QuantizedMatrix

State = Tensor | QuantizedMatrix


def checksum(state: State) -> int:
    values = state.dense_codes if isinstance(state, QuantizedMatrix) else state
    with unwatched():
        values = values._values() if values.is_sparse else values
        if values.is_meta or not values.numel():
            return 0
        bits = (
            values.flatten().contiguous().view(torch.int16 if values.itemsize > 1 else torch.int8)
        )
        return sum(int(part.sum()) for part in bits.split(1 << 20))


def check_loaded(state: State, expected: int | None) -> None:
    """A weight that is packed as it is unpickled must have been read by then."""
    if state.device.type == "meta":
        raise InvalidValueError(
            "a packed weight cannot be loaded to the meta device; use `map_location='cpu'`"
        )
    if expected is not None and expected != checksum(state):
        raise InvalidValueError(
            "a packed weight's values are not there to be packed, as in torch's legacy format; "
            "save it without `_use_new_zipfile_serialization=False`"
        )
