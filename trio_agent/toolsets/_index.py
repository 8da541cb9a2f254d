"""The default ranking of tools: SQLite's full-text search, with BM25 and stemming.

For each word of the query, a tool gets the best BM25 score of the word itself, its synonyms, and
longer words that start with it. The square roots of those are added up, so that matching several
words is worth more than matching one rare word, which is often just the subject of the task.
"""

import math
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
_PREFIX_WEIGHT = 0.6
_SHORTEST_PREFIX = 4

# Each tool is in two tables. In the first, a long list of parameters cannot drown out its name.
_TABLES = {"brief": "3, 1, 0", "whole": "1, 1, 1"}  # the weights of name, description, parameters

# Chinese and Japanese have no spaces, so they are indexed as overlapping pairs of characters.
_UNSPACED = "\u3040-\u30ff\u3400-\u9fff"
_WORD = re.compile(rf"([{_UNSPACED}]+)|([^\W_{_UNSPACED}]+)")
_ENDING = re.compile(r"(?<=...)(e?s|ing|ed)$")
_CAMEL_HUMP = re.compile(r"(?<=[a-z0-9])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z]{2})")

_FILLER_WORDS = """
    a about all an and any are as at be by can do each for from how i if in into is it its me my of
    on or our please so such that the their them then these they this those to use using via was we
    what when which will with you your
"""
# Words that software uses for one thing. Many public tools are described only in Chinese.
_SYNONYMS = """
    get fetch retrieve obtain collect gather 获取, read view open load, list enumerate 列表,
    find search query lookup 查询 搜索 查找, create make generate new build 创建 生成,
    write save store 保存 写入, add insert append, delete remove erase 删除, run execute, send post,
    update edit modify change 更新 修改, convert transform 转换, calculate compute 计算,
    check validate verify, analyze analyse analysis 分析, stop cancel kill, move rename,
    navigate visit go browse, copy duplicate clone, recommend suggest 推荐, translate 翻译,
    image picture photo 图片 图像, chart plot graph diagram visualize 图表, folder directory,
    file path 文件, document doc docx 文档, presentation slides powerpoint ppt pptx,
    spreadsheet excel workbook xlsx, database db sql, repository repo, email mail,
    website webpage site url 网页 网站, location place address 地点 位置 地址, package library,
    information info details 信息 详情, latest recent current 最新 当前 实时, dependencies deps,
    popular trending hot top 热门 热榜 热搜 热点, article paper publication 文章 论文,
    bug issue ticket, configuration config settings, price cost quote 价格, route directions 路线,
    documentation docs, shell terminal bash, news 新闻 资讯, rank ranking 排行 排名 榜单,
    weather 天气, stock 股票, video 视频, music 音乐, movie film 电影, book 书籍 图书, game 游戏,
    recipe dish 菜谱, train 火车, station 车站, city 城市, date 日期, time 时间, user 用户,
    technology tech 科技 技术, product 产品 商品, comment review 评论, finance financial 金融 财经,
    shopping 购物, calendar 日历, map 地图, data 数据, content 内容, company business 公司 商业
"""
_FILLERS = frozenset(_FILLER_WORDS.split())
# Each group is indexed as one more word, which is made up so that no real word starts like it.
_GROUPS = {
    word: f"0q{n}q" for n, group in enumerate(_SYNONYMS.split(",")) for word in group.split()
}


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
                    scores[row] = scores.get(row, 0) + math.sqrt(score)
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
            name, description, parameters = map(_indexed_text, texts)
            insert = "insert into {} (rowid, name, description, parameters) values (?, ?, ?, ?)"
            database.execute(insert.format("brief"), (row, name, description, ""))
            database.execute(insert.format("whole"), (row, name, description, parameters))
        return database


def _scores_for(database: sqlite3.Connection, word: str) -> dict[int, float]:
    # A word holds only letters and digits, so quoting it is enough to keep it from being syntax.
    weights = {f'"{each}"': 1.0 for each in (word, _group_of(word)) if each}
    if len(word) >= _SHORTEST_PREFIX:
        weights[f'"{word}"*'] = _PREFIX_WEIGHT
    best: dict[int, float] = {}
    for term, weight in weights.items():
        scores: Counter[int] = Counter()
        for table, columns in _TABLES.items():
            select = f"select rowid, -bm25({table}, {columns}) from {table} where {table} match ?"
            scores.update(dict(database.execute(select, (term,))))
        for row, score in scores.items():
            best[row] = max(best.get(row, 0), weight * score)
    return best


def _group_of(word: str) -> str | None:
    stem = _ENDING.sub("", word)
    return _GROUPS.get(word) or _GROUPS.get(stem) or _GROUPS.get(f"{stem}e")


def _indexed_text(text: str) -> str:
    words = list(_words(text))
    return " ".join([*words, *filter(None, map(_group_of, words))])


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
