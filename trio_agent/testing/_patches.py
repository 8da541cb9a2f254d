"""Wraps an attribute of a class, a module or an object for the length of one run."""

import contextlib
from collections.abc import Callable
from typing import Any


def patch(stack: contextlib.ExitStack, owner: Any, name: str, wrap: Callable[[Any], Any]) -> None:
    """Replace `owner.name` with `wrap(owner.name)` until `stack` closes."""
    original = getattr(owner, name)
    if name in vars(owner):
        stack.callback(setattr, owner, name, original)
    else:  # it is inherited
        stack.callback(delattr, owner, name)
    setattr(owner, name, wrap(original))
