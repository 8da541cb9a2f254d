"""A table that fills in while the model writes it.

python streamed_table.py                   # the model's part is scripted
python streamed_table.py openai:gpt-5.5    # a real model
"""

import contextlib
import json
import sys
from typing import Annotated, Any

import attrs
import trio

from trio_agent import create_agent
from trio_agent.clients import open_client
from trio_agent.testing import ScriptedClient, Streamed


@attrs.frozen
class Moon:
    name: str
    planet: str
    diameter: Annotated[int, "In kilometres"]
    fact: Annotated[str, "A few words"]


agent = create_agent(id="moons", output_schema=list[Moon])

COLUMNS = {"name": 10, "planet": 9, "diameter": 10, "fact": 42}


def table(rows: list[dict[str, Any]]) -> str:
    """The rows so far. The last may lack some fields, and none has been validated yet."""
    lines = [
        "".join(f"{row.get(column, '...')!s:{width}.{width}}" for column, width in COLUMNS.items())
        for row in [{column: column.upper() for column in COLUMNS}, *rows]
    ]
    return "\n".join("".join(filter(str.isprintable, line)) for line in lines)


ANSWER = json.dumps(
    [
        {"name": "Ganymede", "planet": "Jupiter", "diameter": 5268, "fact": "Wider than Mercury"},
        {"name": "Titan", "planet": "Saturn", "diameter": 5150, "fact": "Has lakes of methane"},
        {"name": "Callisto", "planet": "Jupiter", "diameter": 4821, "fact": "Covered in craters"},
    ]
)
# Six characters at a time, with a pause after each piece.
SCRIPT = ScriptedClient(
    Streamed(*(each for at in range(0, len(ANSWER), 6) for each in (ANSWER[at : at + 6], 0.03)))
)


async def main(model: str | None) -> None:
    clear = "\033[H\033[J" if sys.stdout.isatty() else "\n"
    async with (
        open_client(model) if model else contextlib.nullcontext(SCRIPT) as client,
        agent.stream("List the three largest moons.", client=client) as stream,
    ):
        async for rows in stream.partial_output():
            print(clear + table(rows))
        moons = (await stream.result()).require_output()
    print(f"\nThe widest is {max(moon.diameter for moon in moons):,} km across.")


if __name__ == "__main__":
    trio.run(main, sys.argv[1] if sys.argv[1:] else None)
