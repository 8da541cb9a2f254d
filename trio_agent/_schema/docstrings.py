"""Splitting a docstring into what it says of the function and of each parameter."""

import inspect
import re

_SECTION = re.compile(
    r"^(?:(?:Args|Arguments|Parameters|Params):[ \t]*$"  # Google
    r"|(?:Args|Arguments|Parameters|Params|Other Parameters)[ \t]*\n-{3,}"  # NumPy
    r"|:(?:param|parameter|arg|argument|key|keyword|type)\s)",  # Sphinx
    re.MULTILINE,
)


def split_docstring(docstring: str | None) -> tuple[str, dict[str, str]]:
    """The text without its parameter sections, and the description of each parameter."""
    text = inspect.cleandoc(docstring or "")
    if not _SECTION.search(text):
        return text, {}
    import docstring_parser

    parsed = docstring_parser.parse(text)
    described = {each.arg_name: each.description or "" for each in parsed.params}
    return (parsed.description or "").strip(), described
