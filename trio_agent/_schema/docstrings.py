"""Splitting a docstring into the descriptions of the function and of each parameter."""

import inspect
import re

# docstring-parser parses each section. This pattern finds the sections, because docstring-parser
# cannot return the remaining text as it was written, and drops any text that follows a section.
_INDENTED = r"(?:\n+(?P=margin)[ \t]+\S.*)"
_SECTIONS = (
    r"(?m)^(?P<margin>[ \t]*)(?:"
    # Google's, whose entries lose their indent if the heading is the docstring's first line
    r"(?:Keyword )?(?:Args|Arguments|Parameters|Params):[ \t]*"
    rf"(?P<google>{_INDENTED}+|(?:\n.+)+)"
    # NumPy's, which last until the next underlined heading, or a paragraph that is not an entry
    r"|(?:Other )?(?:Parameters|Params|Arguments|Args)[ \t]*\n[ \t]*-{3,}[ \t]*"
    rf"(?P<numpy>(?:{_INDENTED}|\n+(?P=margin)[\w*]+(?:, *[\w*]+)*(?: *:.*)?$(?!\n[ \t]*---))+)"
    # Sphinx's, which are single fields
    rf"|(?P<sphinx>:(?:param|parameter|arg|argument|key|keyword|type) [^:\n]+:.*{_INDENTED}*))"
)


def split_docstring(docstring: str | None) -> tuple[str, dict[str, str]]:
    """Return the text without its parameter sections, and the description of each parameter."""
    described: dict[str, str] = {}

    def take(found: re.Match[str]) -> str:
        entries = _read_section(found)
        described.update((name, text) for name, text in entries or () if text)
        return found[0] if entries is None else ""

    rest = inspect.cleandoc(docstring or "")
    if ":" in rest or "---" in rest:  # avoids compiling the pattern for a simple docstring
        rest = re.sub(_SECTIONS, take, rest)
    return re.sub(r"\n{3,}", "\n\n", rest).strip(), described


def _read_section(found: re.Match[str]) -> list[tuple[str, str]] | None:
    from docstring_parser import ParseError, google, numpydoc, rest

    try:
        if found["google"]:
            lines = inspect.cleandoc(found["google"]).splitlines()
            parsed = google.parse("\n    ".join(["\nArgs:", *lines]))
        elif found["numpy"]:
            parsed = numpydoc.parse("\nParameters\n----------\n" + inspect.cleandoc(found["numpy"]))
        else:
            parsed = rest.parse(found["sphinx"])
    except ParseError:
        return None
    return [
        (name.strip(), " ".join((each.description or "").split()))
        for each in parsed.params
        for name in each.arg_name.split(",")
    ]
