"""Putting the page together. The run is in it only as JSON, which the script shows as text."""

import base64
import hashlib
import json
import string
from importlib import resources
from typing import Any

import attrs

from trio_agent import Run

from ._overview import page_data

# They share one scope, and each uses only those before it.
_SCRIPTS = ("text.js", "scale.js", "requests.js", "panel.js", "lanes.js", "page.js")


def render_trace(run: Run[Any]) -> str:
    """The HTML text of a page that shows `run`, finished or not, as a timeline.

    The page makes no requests. It holds the run's instructions, tool definitions, messages,
    results, state and metadata, so share it as you would those.

    Args:
        run: Any run. To show what the model was sent, it must have its requests: a run from an
            agent or a store does, and so does one from `to_json(requests=True)`.

    Raises:
        TypeError: `run` is not a `Run`.
    """
    if not isinstance(run, Run):
        raise TypeError(f"render_trace takes a Run, not {type(run).__name__}")
    data = json.dumps(page_data(run), default=_fields, separators=(",", ":"))
    style, script = _asset("page.css"), "\n".join(map(_asset, _SCRIPTS))
    return string.Template(_asset("page.html")).substitute(
        style=style,
        style_hash=_hash(style),
        script=script,
        script_hash=_hash(script),
        data=data.replace("<", r"\u003c"),  # so that nothing in it can end its element
    )


def _fields(value: Any) -> dict[str, Any]:
    return attrs.asdict(value, recurse=False)


def _asset(name: str) -> str:
    return resources.files(__package__).joinpath(name).read_text(encoding="utf-8")


def _hash(text: str) -> str:
    return base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()
