"""SQL from a question. SQLite checks each query, and a bad one goes back to the model.

python sql_generation.py                   # the model's part is scripted
python sql_generation.py openai:gpt-5.5    # a real model
"""

import contextlib
import json
import sqlite3
import sys
from typing import Annotated

import attrs
import trio

from trio_agent import Turn, create_agent
from trio_agent.clients import open_client
from trio_agent.testing import ScriptedClient

LOGS = """
CREATE TABLE logs (at TEXT, service TEXT, level TEXT, message TEXT);
INSERT INTO logs VALUES
    ('2026-03-01 09:00', 'billing', 'error', 'The card was declined'),
    ('2026-03-01 09:05', 'billing', 'error', 'The gateway timed out'),
    ('2026-03-01 09:07', 'search', 'info', 'The index was rebuilt'),
    ('2026-03-01 09:30', 'search', 'error', 'The disk is full');
"""


@attrs.frozen
class Query:
    sql: Annotated[str, "One SELECT statement"]
    explanation: str


@attrs.frozen
class CannotAnswer:
    reason: Annotated[str, "What the tables lack"]


def instructions(turn: Turn[sqlite3.Connection]) -> str:
    tables = "\n".join(sql for (sql,) in turn.deps.execute("SELECT sql FROM sqlite_master"))
    return f"Write a SQLite query that answers the question. The tables are:\n{tables}"


def check(answer: Query | CannotAnswer, turn: Turn[sqlite3.Connection]) -> Query | CannotAnswer:
    if isinstance(answer, Query):
        try:
            # This compiles the query without running it. Only a SELECT fits in the brackets.
            turn.deps.execute(f"EXPLAIN SELECT * FROM ({answer.sql.strip().rstrip(';')}\n)")
        except sqlite3.Error as error:
            raise ValueError(f"SQLite refused the query: {error}") from error
    return answer


agent = create_agent(
    id="sql",
    instructions=instructions,
    output_schema=Query | CannotAnswer,
    validate_output=check,
)


def scripted(sql: str) -> str:
    data = {"sql": sql, "explanation": "Counts the errors of each service."}
    return json.dumps({"result": {"kind": "Query", "data": data}})


SCRIPT = ScriptedClient(
    scripted("SELECT service, count(*) FROM logs WHERE severity = 'error' GROUP BY service"),
    scripted("SELECT service, count(*) FROM logs WHERE level = 'error' GROUP BY service"),
)


async def main(model: str | None) -> None:
    with contextlib.closing(sqlite3.connect(":memory:")) as database:
        database.executescript(LOGS)
        database.execute("PRAGMA query_only = ON")
        async with open_client(model) if model else contextlib.nullcontext(SCRIPT) as client:
            run = await agent.run("How many errors has each service?", client=client, deps=database)

        for message in run.messages:
            if message.from_library:
                print("Sent back:", message.text)
        match run.require_output():
            case Query(sql, explanation):
                print(explanation, sql, *database.execute(sql), sep="\n")
            case CannotAnswer(reason):
                print("No query:", reason)


if __name__ == "__main__":
    trio.run(main, sys.argv[1] if sys.argv[1:] else None)
