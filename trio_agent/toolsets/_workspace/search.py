"""The tools that list files and search them. Both leave out what Git would ignore."""

import fnmatch
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path

import attrs
import jsonschema_rs

from trio_agent import ToolContext, ToolError

from .._folder import MAX_FILE_BYTES, Folder
from .._text import TextFile

try:
    from pathspec import GitIgnoreSpec
except ImportError:
    raise ImportError("a workspace needs an extra: pip install 'trio-agent[workspace]'") from None

_MAX_FILES = 1000
_MAX_MATCHES = 200
_MAX_LINE_CHARS = 300
_MAX_CHOICES = 100  # that the braces of one glob may stand for
_BRACES = re.compile(r"\{([^{},]*(?:,[^{},]*)+)\}")


@attrs.frozen
class _IgnoreFile:
    folder: Path
    rules: GitIgnoreSpec


@attrs.frozen
class Search:
    """The tools that look through a folder."""

    folder: Folder

    def list_files(self, context: ToolContext, path: str = ".", glob: str = "*") -> str:
        """List the files under a folder, nearest first. What .gitignore names is left out.

        Args:
            path: The folder, relative to the workspace.
            glob: Which files to list, such as `*.py` or `tests/**/test_*.py`.
        """
        found = map(str, self._walk(path, glob, context))
        return _first(found, _MAX_FILES, "files") or "No files match."

    def search_files(
        self, pattern: str, context: ToolContext, path: str = ".", glob: str = "*"
    ) -> str:
        """Find the lines that match a regular expression. What .gitignore names is left out.

        Args:
            pattern: The expression, with no look-around or back-references. Start it with `(?i)`
                to ignore case.
            path: A folder or a file, relative to the workspace.
            glob: Which files to search, such as `*.py`.
        """
        matches, skipped = _compile(pattern), 0

        def lines() -> Iterator[str]:
            nonlocal skipped
            for place in self._walk(path, glob, context):
                try:
                    text = TextFile.decode(self.folder.read(place), place).text
                except ToolError:
                    skipped += 1
                    continue
                for number, line in enumerate(text.removesuffix("\n").split("\n"), 1):
                    if matches(line):
                        cut = "…" if len(line) > _MAX_LINE_CHARS else ""
                        yield f"{place}:{number}: {line[:_MAX_LINE_CHARS]}{cut}"

        found = _first(lines(), _MAX_MATCHES, "matches") or "No lines match."
        if skipped:
            found += (
                f"\n[Files not searched: {skipped:,}. They are binary, unreadable, links, or over "
                f"{MAX_FILE_BYTES:,} bytes.]"
            )
        return found

    def _walk(self, path: str, glob: str, context: ToolContext) -> Iterator[Path]:
        """The files under `path`, breadth first. Links are listed, and never followed."""
        start = self.folder.locate(path)
        if not self.folder.is_folder(start):
            yield start
            return
        above = [each for parent in reversed(start.parents) for each in self._ignore_file(parent)]
        if _is_ignored(start, True, above):  # asking for an ignored folder by name shows it
            above = []
        queue, fits = [(start, above)], _compile_glob(glob)
        for parent, ignore_files in queue:
            ignore_files = [*ignore_files, *self._ignore_file(parent)]
            try:
                entries = self.folder.entries(parent)
            except ToolError:
                if parent == start:
                    raise
                continue
            for name, is_folder in entries:
                context.signal.raise_if_cancelled()
                place = parent / name
                if name == ".git" or _is_ignored(place, is_folder, ignore_files):
                    continue
                if is_folder:
                    queue.append((place, ignore_files))
                elif fits(place.parts) or fits(place.parts[len(start.parts) :]):
                    yield place

    def _ignore_file(self, parent: Path) -> list[_IgnoreFile]:
        place = parent / ".gitignore"
        try:
            lines = TextFile.decode(self.folder.read(place), place).text.split("\n")
        except ToolError:
            return []
        return [_IgnoreFile(parent, GitIgnoreSpec.from_lines(filter(_is_rule, lines)))]


def _is_rule(line: str) -> bool:
    """Git passes over a line that it cannot read, where `pathspec` raises."""
    try:
        GitIgnoreSpec.from_lines([line])
    except (ValueError, re.error):
        return False
    return True


def _is_ignored(place: Path, is_folder: bool, ignore_files: list[_IgnoreFile]) -> bool:
    for each in reversed(ignore_files):  # the nearest file that has a rule for it decides
        name = "/".join(place.parts[len(each.folder.parts) :]) + "/" * is_folder
        if (verdict := each.rules.check_file(name).include) is not None:
            return verdict
    return False


def _compile_glob(glob: str) -> Callable[[Sequence[str]], bool]:
    """A test for the parts of a path. A glob with no slash is for a file's name, at any depth."""
    choices = [glob or "*"]
    while any(map(_BRACES.search, choices)):
        choices = [expanded for each in choices for expanded in _expand_braces(each)]
        if len(choices) > _MAX_CHOICES:
            raise ToolError(f"The braces of the glob make over {_MAX_CHOICES} choices.")
    patterns = [Path(each if "/" in each else f"**/{each}").parts for each in choices]
    return lambda parts: any(_fits(parts, pattern) for pattern in patterns)


def _expand_braces(glob: str) -> list[str]:
    if (found := _BRACES.search(glob)) is None:
        return [glob]
    return [glob[: found.start()] + each + glob[found.end() :] for each in found[1].split(",")]


def _fits(parts: Sequence[str], pattern: Sequence[str]) -> bool:
    used: Sequence[int] = [0]  # how many of `parts` the pattern so far can have matched
    for name in pattern:
        if name == "**" and used:
            used = range(used[0], len(parts) + 1)
        else:
            used = [n + 1 for n in used if n < len(parts) and fnmatch.fnmatchcase(parts[n], name)]
    return len(parts) in used


def _compile(pattern: str) -> Callable[[str], bool]:
    """`re` can take exponential time on a model's pattern, and would hold the GIL throughout. The
    schema validator that we already depend on has Rust's engine, which takes linear time."""
    try:
        return jsonschema_rs.validator_for(
            {"pattern": pattern}, pattern_options=jsonschema_rs.RegexOptions()
        ).is_valid
    except ValueError:
        raise ToolError(
            f"{pattern!r} is not a regular expression that can be used here. Put a backslash "
            "before a literal ( [ or {, and use no look-around or back-references."
        ) from None


def _first(lines: Iterable[str], limit: int, what: str) -> str:
    kept: list[str] = []
    for line in lines:
        if len(kept) == limit:
            kept.append(f"[These are the first {limit:,} {what}. Narrow the search to see more.]")
            break
        kept.append(line)
    return "\n".join(kept)
