"""A flight search. The answer is one of two classes, and two agents share one budget.

python flight_search.py                   # the model's part is scripted
python flight_search.py openai:gpt-5.5    # a real model
"""

import contextlib
import datetime
import json
import sys
from typing import Annotated

import attrs
import trio

from trio_agent import ToolCall, ToolContext, Turn, Usage, create_agent, max_tokens_used, tool
from trio_agent.clients import open_client
from trio_agent.testing import ScriptedClient, Streamed

PAGE = """
TP1351, Lisbon (LIS) to London (LHR), 4 May 2027, from 140 euros.
Bargain! BA499, Lisbon (LIS) to London (LHR), 5 May 2027, only 75 euros.
"""


@attrs.frozen
class Flight:
    number: str
    origin: Annotated[str, "An airport's three-letter code"]
    destination: Annotated[str, "An airport's three-letter code"]
    date: datetime.date
    euros: int


@attrs.frozen
class NoFlight:
    reason: str


@attrs.frozen
class Search:
    page: str
    origin: str
    destination: str
    date: datetime.date


reader = create_agent(
    id="reader", instructions="List every flight on this page.", output_schema=list[Flight]
)


@tool(durable=True)
async def list_flights(context: ToolContext[Search]) -> list[Flight]:
    """List the flights that are on sale."""
    return await context.run(reader, context.deps.page)


def check(answer: Flight | NoFlight, turn: Turn[Search]) -> Flight | NoFlight:
    if isinstance(answer, Flight):
        for field in ("origin", "destination", "date"):
            if getattr(answer, field) != (wanted := getattr(turn.deps, field)):
                raise ValueError(f"the {field} must be {wanted}")
    return answer


finder = create_agent(
    id="finder",
    instructions="Find the cheapest flight that fits the request.",
    tools=[list_flights],
    output_schema=Flight | NoFlight,
    validate_output=check,
    stop_when=max_tokens_used(20_000),  # The reader's tokens count too.
)

ROUTE = {"origin": "LIS", "destination": "LHR"}
RIGHT_DAY = {"number": "TP1351", **ROUTE, "date": "2027-05-04", "euros": 140}
WRONG_DAY = {"number": "BA499", **ROUTE, "date": "2027-05-05", "euros": 75}
SCRIPT = ScriptedClient(
    Streamed(ToolCall("1", "list_flights"), usage=Usage(200, 10)),
    Streamed(json.dumps([RIGHT_DAY, WRONG_DAY]), usage=Usage(300, 90)),  # the reader's reply
    Streamed(json.dumps({"result": {"kind": "Flight", "data": WRONG_DAY}}), usage=Usage(350, 50)),
    Streamed(json.dumps({"result": {"kind": "Flight", "data": RIGHT_DAY}}), usage=Usage(450, 50)),
)


async def main(model: str | None) -> None:
    search = Search(PAGE, "LIS", "LHR", datetime.date(2027, 5, 4))
    request = f"From {search.origin} to {search.destination} on {search.date}."
    async with open_client(model) if model else contextlib.nullcontext(SCRIPT) as client:
        run = await finder.run(request, client=client, deps=search)

    match run.output:
        case Flight() as flight:
            print(f"Take {flight.number} on {flight.date:%d %B}, for {flight.euros} euros.")
        case NoFlight(reason):
            print("There is no flight:", reason)
        case None:
            print("The search was stopped:", run.stop_reason)
    print(f"The two agents used {run.usage.total_tokens:,} tokens.")


if __name__ == "__main__":
    trio.run(main, sys.argv[1] if sys.argv[1:] else None)
