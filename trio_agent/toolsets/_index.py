"""The default ranking of tools: SQLite's full-text search, with BM25 and stemming.

A tool's score is the sum of what it gets for each word of the query. A word counts in full where
it occurs itself, and for less where a synonym or a longer word that starts with it occurs.
"""

import re
import sqlite3
import threading
import weakref
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import trio

from trio_agent import Tool

_MOST_WORDS = 64  # of one query
_INEXACT = 0.6  # the weight of a synonym or a longer word
_SHORTEST_PREFIX = 4

# Each tool is in two tables. In the first, a long list of parameters cannot drown out its name.
_TABLES = {"brief": "3, 1, 0", "whole": "1, 1, 1"}  # the weights of name, description, parameters

# Chinese and Japanese have no spaces, so they are indexed as overlapping pairs of characters.
_UNSPACED = "\u3040-\u30ff\u3400-\u9fff"
_WORD = re.compile(rf"([{_UNSPACED}]+)|([^\W_{_UNSPACED}]+)")
_CAMEL_HUMP = re.compile(r"(?<=[a-z0-9])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z]{2})")

_FILLER_WORDS = """
    a about all an and any are as at be by can do each for from how i if in into is it its me my of
    on or our please so such that the their them then these they this those to use using via was we
    what when which will with you your
"""
# Words that software uses for one thing.
_SYNONYM_GROUPS = """
    get fetch retrieve obtain collect gather, read view open load, find search query lookup,
    create make generate new build, write save store, add insert append, delete remove erase,
    update edit modify change, list enumerate, run execute, send post, convert transform,
    calculate compute, check validate verify, analyze analyse analysis, stop cancel kill,
    navigate visit go browse, copy duplicate clone, move rename, image picture photo,
    chart plot graph diagram visualize, folder directory, file path, document doc docx,
    presentation slides powerpoint ppt pptx, spreadsheet excel workbook xlsx, database db sql,
    repository repo, website webpage site url, email mail, location place address,
    information info details, latest recent current, popular trending hot top,
    article paper publication, bug issue ticket, configuration config settings, price cost quote,
    route directions, package library, dependencies deps, documentation docs, shell terminal bash
"""
_FILLERS = frozenset(_FILLER_WORDS.split())
_SYNONYMS = {word: group.split() for group in _SYNONYM_GROUPS.split(",") for word in group.split()}


class KeywordIndex:
    """Ranks one list of tools. The index is built by the first search."""

    def __init__(self, tools: Sequence[Tool]) -> None:
        self._tools = tools
        self._lock = threading.Lock()
        self._database: sqlite3.Connection | None = None

    async def rank(self, query: str) -> list[Tool]:
        """The tools that match `query` at all, best first."""
        return await trio.to_thread.run_sync(self._rank, query)

    def _rank(self, query: str) -> list[Tool]:
        words = list(dict.fromkeys(_words(query)))
        scores: dict[int, float] = {}
        with self._lock:
            database = self._database = self._database or self._build()
            for word in ([each for each in words if each not in _FILLERS] or words)[:_MOST_WORDS]:
                for row, score in _scores_for(database, word).items():
                    scores[row] = scores.get(row, 0) + score
        # A tool that the query names comes first. A plain word may be no name, unless it is alone.
        names = re.findall(r"[\w-]+", query)
        named = {name for name in names if len(names) == 1 or not name.isalpha() or _humps(name)}
        rows = sorted(scores, key=lambda row: (self._tools[row].id not in named, -scores[row], row))
        return [self._tools[row] for row in rows]

    def _build(self) -> sqlite3.Connection:
        database = sqlite3.connect(":memory:", check_same_thread=False)
        weakref.finalize(self, database.close)
        for table in _TABLES:
            database.execute(
                f"create virtual table {table} using fts5(name, description, parameters, "
                "content='', tokenize='porter unicode61')"
            )
        for row, tool in enumerate(self._tools):
            texts = (tool.id, tool.description, " ".join(_schema_texts(tool.parameters)))
            name, description, parameters = (" ".join(_words(text)) for text in texts)
            insert = "insert into {} (rowid, name, description, parameters) values (?, ?, ?, ?)"
            database.execute(insert.format("brief"), (row, name, description, ""))
            database.execute(insert.format("whole"), (row, name, description, parameters))
        return database


def _scores_for(database: sqlite3.Connection, word: str) -> dict[int, float]:
    # A word holds only letters and digits, so quoting it is enough to keep it from being syntax.
    weights = {f'"{each}"': _INEXACT for each in _SYNONYMS.get(word, ())} | {f'"{word}"': 1}
    if len(word) >= _SHORTEST_PREFIX:
        weights[f'"{word}"*'] = _INEXACT
    best: dict[int, float] = {}
    for term, weight in weights.items():
        scores: Counter[int] = Counter()
        for table, columns in _TABLES.items():
            select = f"select rowid, -bm25({table}, {columns}) from {table} where {table} match ?"
            scores.update(dict(database.execute(select, (term,))))
        for row, score in scores.items():
            best[row] = max(best.get(row, 0), weight * score)
    return best


def _humps(word: str) -> list[str]:
    """The parts of a word in camelCase. Any other word has none."""
    parts = _CAMEL_HUMP.split(word)
    return parts if len(parts) > 1 else []


def _words(text: str) -> Iterator[str]:
    for unspaced, word in _WORD.findall(text):
        if unspaced:
            yield from (unspaced[i : i + 2] for i in range(max(len(unspaced) - 1, 1)))
        else:
            yield from (each.lower() for each in (word, *_humps(word)))


def _schema_texts(schema: Any) -> Iterator[str]:
    """The names, descriptions and allowed values in a JSON Schema."""
    if isinstance(schema, list):
        for each in schema:
            yield from _schema_texts(each)
    elif isinstance(schema, Mapping):
        for key, value in schema.items():
            if key == "description" and isinstance(value, str):
                yield value
            elif key in ("properties", "enum") and isinstance(value, Mapping | list):
                yield from (each for each in value if isinstance(each, str))
            yield from _schema_texts(value)
