"""`@internal`, the decorator for values that never leave the library."""

import functools
from typing import TYPE_CHECKING

import attrs

if TYPE_CHECKING:
    from attrs import frozen as internal
else:
    # It is the type checker that keeps these frozen. Freezing at run time makes a value three times
    # as slow to create, and each turn creates a dozen. They compare by identity.
    internal = functools.partial(attrs.define, eq=False, repr=False, match_args=False)

__all__ = ["internal"]
