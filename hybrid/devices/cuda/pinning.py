"""Page-locks NumPy arrays where they lie. Plans that use the same array share the lock."""

from __future__ import annotations

import collections
import contextlib
import threading

import numpy as np

from hybrid.devices.cuda.driver import api
from hybrid.view import address_of

SMALLEST = 1 << 20
"""Below this, a copy through staging memory is as quick."""

_users: collections.Counter[tuple[int, int]] = collections.Counter()
_lock = threading.RLock()


def pin(address: int, nbytes: int, owner: object, resources: contextlib.ExitStack) -> bool:
    # CUDA refuses a copy that lies partly in locked memory. So lock the whole allocation, lest the
    # user's other libraries fail on a larger view of it.
    root = None
    while owner is not None:
        root = owner if isinstance(owner, np.ndarray) else root
        owner = getattr(owner, "base", None)
    if nbytes < SMALLEST or root is None or not root.flags.forc or root.nbytes > 8 * nbytes:
        return False
    whole = address_of(root), root.nbytes
    if not whole[0] <= address <= address + nbytes <= sum(whole):
        return False
    cu = api()
    with _lock:
        if not _users[whole]:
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
