"""An airline's help desk. Three agents hand a conversation to one another over several messages.

python customer_service.py                   # the model's part is scripted
python customer_service.py openai:gpt-5.5    # a real model
"""

import contextlib
import sys
from typing import Annotated, Literal

import attrs
import trio

from trio_agent import Agent, Handoff, ToolCall, ToolContext, ToolError, create_agent, tool
from trio_agent.clients import open_client
from trio_agent.stores import MemoryStore
from trio_agent.testing import ScriptedClient


@attrs.frozen
class Airline:
    seats: dict[str, str]  # by booking reference


@attrs.frozen
class SeatRequest:
    booking: Annotated[str, "The customer's booking reference"]


def open_booking(request: SeatRequest, context: ToolContext[Airline]) -> None:
    if request.booking not in context.deps.seats:
        raise ToolError(f"There is no booking {request.booking}.")  # This refuses the handoff.
    context.set_state({"booking": request.booking})


@tool(idempotent=True)
async def change_seat(seat: str, context: ToolContext[Airline]) -> str:
    """Move the customer to another seat, such as 12A."""
    booking, seats = context.state["booking"], context.deps.seats
    if seat != seats[booking] and seat in seats.values():
        raise ToolError(f"{seat} is taken.")
    seats[booking] = seat
    return f"Booking {booking} has seat {seat}."


@tool(read_only=True)
async def look_up_policy(topic: Literal["bags", "wifi"]) -> str:
    """Read the airline's policy on a topic."""
    return {"bags": "One bag of up to 23 kg is free.", "wifi": "Wi-Fi is free."}[topic]


# `triage` does not exist yet, so these two name it in a function.
seating = create_agent(
    id="seating",
    instructions="Ask which seat the customer wants, and change it. Hand anything else to triage.",
    tools=[change_seat],
    handoffs=lambda: [triage],
)
policies = create_agent(
    id="policies",
    instructions="Answer only from the policies. Hand anything else to triage.",
    tools=[look_up_policy],
    handoffs=lambda: [triage],
)
triage: Agent[str, Airline] = create_agent(
    id="triage",
    instructions="Hand the customer to the agent that can help.",
    handoffs=[
        Handoff(policies, description="For questions about bags or Wi-Fi."),
        Handoff(
            seating,
            description="For changing a seat.",
            input_schema=SeatRequest,
            on_handoff=open_booking,
        ),
    ],
)

MESSAGES = ["I'd like another seat on booking K7Q2.", "14C, please.", "And can I bring a bag?"]
SCRIPT = ScriptedClient(
    ToolCall("1", "transfer_to_seating", {"booking": "K7Q2"}),
    "Which seat would you like?",
    ToolCall("2", "change_seat", {"seat": "14C"}),
    "You are in 14C now.",
    ToolCall("3", "transfer_to_triage"),
    ToolCall("4", "transfer_to_policies"),
    ToolCall("5", "look_up_policy", {"topic": "bags"}),
    "Yes, one bag of up to 23 kg is free.",
)


async def main(model: str | None) -> None:
    airline = Airline({"K7Q2": "31B", "M3X8": "12A"})
    store = MemoryStore()  # With `open_store`, the conversation would outlive this process.
    async with open_client(model) if model else contextlib.nullcontext(SCRIPT) as client:
        for message in MESSAGES:
            run = await triage.run(
                message,
                client=client,
                deps=airline,
                store=store,
                conversation="customer-1",
                keep_agent=True,
                keep_state=True,
            )
            print(f"customer: {message}\n{run.active_agent_id}: {run.require_output()}")
    print("Seats:", airline.seats)


if __name__ == "__main__":
    trio.run(main, sys.argv[1] if sys.argv[1:] else None)
