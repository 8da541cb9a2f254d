"""Edits to a request's JSON: laying `extra_body` over it, and removing a field from it."""

from collections.abc import Mapping, Sequence
from typing import Any

import msgspec

from ._fields import Json


def _as_dict(value: object) -> Json:
    if isinstance(value, Mapping):
        return dict(value)
    raise TypeError(f"{type(value).__name__} is not JSON")


encode = msgspec.json.Encoder(enc_hook=_as_dict).encode


def json_object(extra_body: Mapping[str, Any]) -> Json:
    """Return a copy of `extra_body` that is made of plain JSON values."""
    try:
        copy: Json = msgspec.json.decode(encode(extra_body), type=dict)
    except (TypeError, msgspec.ValidationError) as error:
        raise TypeError(f"extra_body must be a mapping of JSON values: {error}") from None
    return copy


def overlay(base: Json, extra: Json) -> Json:
    """Lay `extra` over `base`: objects merge, lists are added to, and `None` removes a field."""
    merged = dict(base)
    for key, new in extra.items():
        old = merged.get(key)
        if new is None and key in merged:
            del merged[key]
        elif isinstance(old, dict) and isinstance(new, dict) and _can_merge(key, old, new):
            merged[key] = overlay(old, new)
        elif isinstance(old, list) and isinstance(new, list):
            merged[key] = old + [item for item in new if item not in old]
        else:
            merged[key] = new
    return merged


def _can_merge(key: str, old: Json, new: Json) -> bool:
    """A mix of two schemas, or of two objects whose `type` differs, would mean neither."""
    return not key.lower().endswith("schema") and (
        "type" not in old or new.get("type", old["type"]) == old["type"]
    )


def without(value: Any, path: Sequence[str]) -> Any:
    """Return `value` without the field at `path`. In a list, the path applies to every item."""
    if isinstance(value, list):
        return [without(item, path) for item in value]
    if not isinstance(value, dict) or path[0] not in value:
        return value
    if len(path) == 1:
        return {key: item for key, item in value.items() if key != path[0]}
    return {**value, path[0]: without(value[path[0]], path[1:])}
