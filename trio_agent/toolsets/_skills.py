"""`skills`: instructions in `SKILL.md` files, which a model loads when it needs them."""

import json
import logging
import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import attrs

from trio_agent import File, Image, Offer, Tool, ToolError, Turn, tool

from ._folder import Folder
from ._pages import MAX_PAGE_CHARS, as_attachment, read_page
from ._text import TextFile

logger = logging.getLogger("trio_agent")

_SKILL_FILE = "SKILL.md"
_MAX_LISTED_FILES = 200
_MAX_HEADER_CHARS = 20_000
_FENCE = re.compile(r"^---[ \t]*$", re.MULTILINE)
_UNQUOTED_DESCRIPTION = re.compile(r"""^description:[ \t]+([^\s"'|>].*(?:\n+[ \t].*)*)""", re.M)


@attrs.frozen
class Skill:
    """One `SKILL.md`, and the folder that it is in."""

    name: str
    """What the model loads it by."""
    description: str
    """Tells the model when to load it."""
    instructions: str
    """The text after the front matter."""
    folder: Path
    """Where it is."""
    files: tuple[str, ...]
    """The folder's other files, relative to it."""


class Skills:
    """A toolset of skills. `skills` makes it. Iterating it gives its tools."""

    def __init__(self, found: Mapping[str, Skill], failures: Mapping[Path, str]) -> None:
        self.skills = found
        """The skills, by name."""
        self.failures = failures
        """For each `SKILL.md` that could not be used, the reason."""
        tools = [tool(self._load_skill, id="load_skill", read_only=True, pinned=True)]
        if any(skill.files for skill in found.values()):
            tools.append(tool(self._read_skill_file, id="read_skill_file", read_only=True))
        lines = [
            "A skill holds instructions for one kind of task. When a task fits one of these, call "
            "load_skill with its name before you start, and follow what it says.",
            *(f"- {skill.name}: {skill.description}" for skill in found.values()),
        ]
        self._offer = Offer(tools, "\n".join(lines)) if found else Offer([])

    def __iter__(self) -> Iterator[Tool]:
        return iter(self._offer.tools)

    def offer(self, turn: Turn[Any], /) -> Offer:
        """Give an agent the tools, and the skills' names and descriptions. The agent calls this."""
        return self._offer

    async def _load_skill(self, name: str) -> str:
        """Get the instructions of a skill.

        Args:
            name: The skill's name.
        """
        skill = self._find(name)
        if not skill.files:
            return skill.instructions
        names = "\n".join(skill.files[:_MAX_LISTED_FILES])
        if (more := len(skill.files) - _MAX_LISTED_FILES) > 0:
            names += f"\nand {more:,} more"
        return (
            f"{skill.instructions}\n\n[The skill's folder is {skill.folder}. Its other files, "
            f"which read_skill_file can read:\n{names}]"
        )

    def _read_skill_file(self, name: str, path: str, first_line: int = 1) -> str | Image | File:
        """Read a file that comes with a skill.

        Args:
            name: The skill's name.
            path: The file, relative to the skill's folder.
            first_line: The line to start at, from 1.
        """
        folder = Folder(self._find(name).folder)
        data = folder.read(place := folder.locate(path))
        if attachment := as_attachment(data, place):
            return attachment
        page = read_page(data, place, first_line, 2000)
        return f"{page.text}[{page.note}]"

    def _find(self, name: str) -> Skill:
        if name not in self.skills:
            raise ToolError(f"There is no skill {name!r}. The skills are: {', '.join(self.skills)}")
        return self.skills[name]


def skills(folder: str | os.PathLike[str], *more: str | os.PathLike[str]) -> Skills:
    """Read the `SKILL.md` files under a folder now, and make a toolset of them.

    The model is told each skill's name and description, and gets the rest from `load_skill(name)`.
    That result is pinned, so no history strategy drops it. A file with a mistake is logged and put
    in `failures`, and the rest are used. This needs the `workspace` extra.

    Args:
        folder: A folder of skills, at any depth, or the folder of one skill.
        *more: Further folders. Of two skills with one name, the first is used.

    Raises:
        OSError: A folder does not exist.
    """
    found: dict[str, Skill] = {}
    failures: dict[Path, str] = {}
    seen: set[Path] = set()
    for root in [Folder.at(each).root for each in (folder, *more)]:
        for place in _skill_folders(root, seen):
            try:
                skill = _read_skill(place)
                if found.setdefault(skill.name, skill) is not skill:
                    raise ValueError(f"{found[skill.name].folder} has the same name")
            except (ValueError, ToolError) as error:
                failures[place / _SKILL_FILE] = str(error)
                logger.warning("left out the skill in %s: %s", place, error)
    return Skills(found, failures)


def _skill_folders(root: Path, seen: set[Path]) -> Iterator[Path]:
    """Skills are often installed as links, so a link is followed if it leads straight to one."""
    for parent, folders, files in os.walk(root):
        folders[:] = sorted(set(folders) - {".git", "node_modules"})
        if _SKILL_FILE in files:
            folders.clear()
            places = [Path(parent)]
        else:
            links = [link for name in folders if (link := Path(parent, name)).is_symlink()]
            places = [link.resolve() for link in links if os.path.isfile(link / _SKILL_FILE)]
        for place in places:
            if place not in seen:
                seen.add(place)
                yield place


def _read_skill(place: Path) -> Skill:
    folder = Folder(place)
    text = read_instructions(folder, _SKILL_FILE)
    parts = _FENCE.split(text.lstrip(), maxsplit=2)
    if len(parts) < 3 or parts[0]:
        raise ValueError(f"{_SKILL_FILE} must start with front matter, between two lines of ---")
    header = _parse_front_matter(parts[1])
    name, description = header.get("name") or place.name, header.get("description")
    if not isinstance(name, str) or not isinstance(description, str) or not description.strip():
        raise ValueError("its front matter needs a name and a description, as text")
    name, description = " ".join(name.split()), " ".join(description.split())
    return Skill(name, description, parts[2].strip(), place, tuple(_other_files(place)))


def read_instructions(folder: Folder, name: str) -> str:
    """The text of a file that goes to a model whole. Raises `ToolError`."""
    file = TextFile.decode(folder.read(folder.locate(name)), Path(name))
    if not file.is_unicode:
        raise ToolError(f"{name} is not UTF-8: save it again as UTF-8.")
    if len(text := file.text) > MAX_PAGE_CHARS:
        raise ToolError(f"{name} has {len(text):,} characters; the limit is {MAX_PAGE_CHARS:,}.")
    return text


def _parse_front_matter(text: str) -> dict[str, Any]:
    try:
        import yaml
    except ImportError:
        raise ImportError("skills need an extra: pip install 'trio-agent[workspace]'") from None
    if len(text) > _MAX_HEADER_CHARS:
        raise ValueError(f"its front matter is over {_MAX_HEADER_CHARS:,} characters")
    text = text.replace("\xa0", " ")  # as in text that was copied from a web page
    # People write "Use when: ..." and "issue #3" with no quotes, which YAML refuses or cuts short.
    text = _UNQUOTED_DESCRIPTION.sub(
        lambda match: f"description: {json.dumps(match[1], ensure_ascii=False)}", text
    )
    try:
        header = yaml.load(text, yaml.BaseLoader)  # this loader builds only text, lists and dicts
    except (yaml.YAMLError, RecursionError) as error:
        problem = " ".join(str(error).split())
        raise ValueError(f"its front matter is not valid YAML: {problem}") from None
    return header if isinstance(header, dict) else {}


def _other_files(place: Path) -> Iterator[str]:
    for parent, folders, files in os.walk(place):
        folders[:] = sorted(name for name in folders if not name.startswith((".", "node_modules")))
        paths = (Path(parent, name).relative_to(place) for name in sorted(files))
        yield from (str(p) for p in paths if str(p) != _SKILL_FILE and not p.name.startswith("."))
