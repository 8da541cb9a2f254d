"""Rewriting JavaScript's lenient regular expressions in its strict syntax.

JSON Schema validators read a pattern as JavaScript does with the `u` flag. Most servers write
theirs for use without that flag, where a character that cannot be syntax stands for itself
(ECMA-262, annex B.1.2). These are the forms that differ:

    [\\w-.]    a hyphen beside a class such as \\w
    {[a-z]+}  a brace that is not part of a quantifier
    \\<        a backslash before a character that needs none
"""

import re

_ESCAPE = (
    r"\\(?:[pP]\{[^}]*\}|u\{[0-9a-fA-F]+\}|u[0-9a-fA-F]{4}|x[0-9a-fA-F]{2}|c[a-zA-Z]|k<\w+>|.)"
)
_TOKEN = rf"(?s){_ESCAPE}|\[(?:\\.|[^\]\\])*\]|\{{[0-9]+(?:,[0-9]*)?\}}|[{{}}]"
_CLASS_ITEM = rf"(?s)({_ESCAPE}|.)(?:-({_ESCAPE}|.))?"
_CLASS_ESCAPE = r"\\[dDsSwW]|\\[pP]\{.*"
_MEANINGFUL = frozenset(r"^$\.*+?()[]{}|/-bBdDfnrsStvwW0123456789")
# JavaScript would read these as letters, but only authors who mean Python's anchors write them.
_ANCHORS = {r"\A": "^", r"\Z": "$", r"\z": "$"}


def strict_pattern(pattern: str) -> str:
    """Return a pattern that means the same. One that is already strict is unchanged."""
    return re.sub(_TOKEN, _rewrite_token, pattern)


def _rewrite_token(match: re.Match[str]) -> str:
    token = match[0]
    if token in ("{", "}"):
        return "\\" + token
    if token.startswith("["):
        opening = "[^" if token.startswith("[^") else "["
        return opening + re.sub(_CLASS_ITEM, _rewrite_class_item, token[len(opening) : -1]) + "]"
    return _ANCHORS.get(token) or _rewrite_escape(token)


def _rewrite_class_item(match: re.Match[str]) -> str:
    ends = [_rewrite_escape(each) for each in match.groups() if each]
    is_range = not any(re.fullmatch(_CLASS_ESCAPE, each) for each in ends)
    return "-".join(ends) if is_range else r"\-".join(r"\-" if e == "-" else e for e in ends)


def _rewrite_escape(token: str) -> str:
    needless = len(token) == 2 and token[0] == "\\" and token[1] not in _MEANINGFUL
    return token[1] if needless else token
