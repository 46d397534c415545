"""Decodes the arrays in RLlib's logs. Of a pickle, nothing but arrays of numbers is loaded."""

import base64
import io
import pickle
from collections import OrderedDict
from typing import Any

import msgpack.fallback
import numpy as np
import pyarrow as pa


def _dtype(name: Any, *_: Any) -> Any:
    if (dtype := np.dtype(name, copy=True)).kind not in "biuf":
        raise pickle.UnpicklingError(f"it holds an array of {dtype}, and only numbers are loaded")
    return dtype


# What NumPy's pickles call, none of which is handed to the pickle itself.
_CALLS: dict[str, Any] = {
    "dtype": _dtype,
    "ndarray": None,
    "_reconstruct": lambda *_: np.empty(0),
    "_frombuffer": lambda data, dtype, shape, order: np.frombuffer(data, dtype).reshape(
        shape, order=order
    ),
    "scalar": lambda dtype, data: np.frombuffer(data, dtype)[0],
    "OrderedDict": OrderedDict,
}


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if module.partition(".")[0] not in ("numpy", "collections") or name not in _CALLS:
            raise pickle.UnpicklingError(
                f"a pickle calls {module}.{name}, and only arrays are loaded"
            )
        return _CALLS[name]


def decompressed(value: Any) -> Any:
    """A compressed column is a pickle, in an LZ4 frame, in Base64."""
    if not isinstance(value, str | bytes):
        return value
    with pa.input_stream(pa.py_buffer(base64.b64decode(value)), compression="lz4") as stream:
        return _Unpickler(io.BytesIO(stream.read())).load()


def episode_state(packed: bytes) -> dict[str, Any]:
    """Arrays of objects, which msgpack-numpy would unpickle, are left as they are stored."""

    def decode(stored: dict[Any, Any]) -> Any:
        if (
            b"nd" not in stored
            or stored.get(b"kind")
            or np.dtype(stored[b"type"]).kind not in "biuf"
        ):
            return stored
        return np.frombuffer(stored[b"data"], stored[b"type"]).reshape(stored.get(b"shape", ()))

    # msgpack-numpy replaces the functions of the msgpack package, but not those of this module.
    return dict(msgpack.fallback.unpackb(packed, object_hook=decode, strict_map_key=False))
