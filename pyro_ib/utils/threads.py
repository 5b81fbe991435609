"""Taking turns at what all threads share: Pyro's stack of handlers, its switches, and the random stream."""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager

_lock = threading.RLock()


@contextmanager
def alone() -> Iterator[None]:
    """Wait until no other thread is inside this context. It may be nested."""
    with _lock:
        yield


def _renew_lock() -> None:
    """A forked child has none of the threads that could release the lock."""
    global _lock
    _lock = threading.RLock()


if hasattr(os, "register_at_fork"):  # Windows does not fork.
    os.register_at_fork(after_in_child=_renew_lock)
