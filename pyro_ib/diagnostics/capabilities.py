"""What a user's distribution can do."""

from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")


def if_implemented(method: Callable[[], T]) -> T | None:
    """Call a distribution's optional method, such as ``cdf`` or ``sample``, or else return ``None``.

    Every torch distribution defines them all, and raising is its only way to say that one is missing.
    """
    try:
        return method()
    except NotImplementedError:
        return None
