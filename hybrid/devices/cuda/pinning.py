"""Page-locks NumPy arrays where they lie. Plans that use the same array share the lock."""

from __future__ import annotations

import collections
import contextlib
import threading
from typing import Any

import numpy as np

from hybrid.devices.cuda.driver import api
from hybrid.view import address_of

SMALLEST = 1 << 20
"""Below this, a copy through staging memory is as quick."""

_users: collections.Counter[tuple[int, int]] = collections.Counter()
_lock = threading.RLock()


def _allocation(owner: Any) -> tuple[tuple[int, int], Any] | None:
    """The address and size of the allocation under an array, and what keeps it alive. None if that is unknown."""
    while isinstance(owner, (np.ndarray, memoryview)):
        base = owner.obj if isinstance(owner, memoryview) else owner.base
        if base is None:
            return (
                ((address_of(owner), owner.nbytes), owner)
                if isinstance(owner, np.ndarray) and owner.flags.owndata
                else None
            )
        owner = base
    if hasattr(owner, "untyped_storage"):  # PyTorch's
        storage = owner.untyped_storage()
        return (storage.data_ptr(), storage.nbytes()), storage
    try:
        raw = np.frombuffer(owner, np.uint8)
    except (TypeError, ValueError, BufferError):
        return None
    return (address_of(raw), raw.size), raw


def pin(address: int, nbytes: int, owner: object, resources: contextlib.ExitStack) -> bool:
    # CUDA refuses a copy that lies partly in locked memory. So lock the whole allocation, lest the
    # user's other libraries fail on a larger view of it.
    found = _allocation(owner) if nbytes >= SMALLEST else None
    if found is None:
        return False
    whole, root = found
    if whole[1] > 8 * nbytes or not whole[0] <= address <= address + nbytes <= sum(whole):
        return False
    cu = api()
    with _lock:
        if not _users[whole]:
            if hasattr(root, "data_ptr") and not cu.cuMemHostGetFlags(whole[0])[0]:  # PyTorch has locked it
                return True
            (status,) = cu.cuMemHostRegister(*whole, cu.CU_MEMHOSTREGISTER_PORTABLE)
            if status:  # read-only pages, a limit on locked memory, or an overlap with another lock
                return False
        _users[whole] += 1
    resources.callback(_unpin, whole, root)
    return True


def _unpin(whole: tuple[int, int], keep_alive: object) -> None:
    with _lock:
        _users[whole] -= 1
        if not _users[whole]:
            del _users[whole]
            api().cuMemHostUnregister(whole[0])
