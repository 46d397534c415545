"""Ray's key-value store, which every process of a cluster can read.

Without a Ray, this process keeps the values for itself.
"""

import sys
from typing import Any

_local: dict[str, bytes] = {}


def put(key: str, value: str | bytes) -> None:
    if store := _store():
        store._internal_kv_put(f"external-env/{key}", value, overwrite=True)
    else:
        _local[key] = value.encode() if isinstance(value, str) else value


def get(key: str) -> bytes | None:
    store = _store()
    return (store and store._internal_kv_get(f"external-env/{key}")) or _local.get(key)


def delete_all(prefix: str) -> None:
    for key in [each for each in _local if each.startswith(prefix)]:
        del _local[key]
    if store := _store():
        store._internal_kv_del(f"external-env/{prefix}", del_by_prefix=True)


def _store() -> Any:
    if not ("ray" in sys.modules and sys.modules["ray"].is_initialized()):
        return None
    from ray.experimental import internal_kv

    return internal_kv
