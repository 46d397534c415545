"""Ray's key-value store, which every process of a cluster can read. It is empty without a Ray."""

import sys
from typing import Any


def put(key: str, value: str | bytes) -> None:
    if store := _store():
        store._internal_kv_put(f"external-env/{key}", value, overwrite=True)


def get(key: str) -> bytes | None:
    store = _store()
    return store._internal_kv_get(f"external-env/{key}") if store else None


def delete_all(prefix: str) -> None:
    if store := _store():
        store._internal_kv_del(f"external-env/{prefix}", del_by_prefix=True)


def _store() -> Any:
    if not ("ray" in sys.modules and sys.modules["ray"].is_initialized()):
        return None
    from ray.experimental import internal_kv

    return internal_kv
