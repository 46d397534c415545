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


def _array(data: bytes, dtype: Any, shape: Any = (), order: Any = "C") -> Any:
    return np.frombuffer(data, _dtype(dtype)).reshape(shape, order=order)


# These stand in for the functions that the pickle of an array, or of a dict of them, names.
_CALLS: dict[str, Any] = {"dtype": _dtype, "_frombuffer": _array, "OrderedDict": OrderedDict}
_CALLS |= {"ndarray": None, "_reconstruct": lambda *_: np.empty(0)}
_CALLS |= {"scalar": lambda dtype, data: _array(data, dtype)}


class _ArrayUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if module.partition(".")[0] not in ("numpy", "collections") or name not in _CALLS:
            raise pickle.UnpicklingError(f"it calls {module}.{name}, and only arrays are loaded")
        return _CALLS[name]


def decompressed(value: Any) -> Any:
    """A compressed column is a pickle, in an LZ4 frame, in Base64."""
    if not isinstance(value, str | bytes):
        return value
    with pa.input_stream(pa.py_buffer(base64.b64decode(value)), compression="lz4") as stream:
        return _ArrayUnpickler(io.BytesIO(stream.read())).load()


def episode_state(packed: bytes) -> Any:
    """Arrays of objects, which msgpack-numpy would unpickle, are left as they are stored."""

    def decode(item: dict[Any, Any]) -> Any:
        is_array = b"nd" in item and not item.get(b"kind") and item[b"type"][1] in "biuf"
        return _array(item[b"data"], item[b"type"], item.get(b"shape", ())) if is_array else item

    # RLlib has msgpack-numpy replace the functions of the package, but not those of this module.
    return msgpack.fallback.unpackb(packed, object_hook=decode, strict_map_key=False)
