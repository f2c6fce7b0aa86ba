"""Users' values as JSON: arrays become lists, bytes base64, and what is not finite null."""

from typing import Any

import msgspec
import numpy as np


def _simplify(value: Any) -> Any:
    if isinstance(value, np.ndarray):
        return value.tolist()
    if isinstance(value, complex):
        return [value.real, value.imag]
    raise TypeError(f"a {type(value).__name__} has no JSON form")


encode = msgspec.json.Encoder(enc_hook=_simplify).encode
