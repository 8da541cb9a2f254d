"""LangGraph with its beta `DeltaChannel`, which saves each step's messages and not all of them."""

from typing import Annotated

from langchain.agents import AgentState
from langgraph.channels.delta import DeltaChannel
from langgraph.graph.message import add_messages

from . import langgraph


def add_batches(messages, writes):
    batches = [write if isinstance(write, list) else [write] for write in writes]
    return add_messages(messages, [message for batch in batches for message in batch])


class State(AgentState):
    messages: Annotated[list, DeltaChannel(add_batches)]


class Adapter(langgraph.Adapter):
    state_schema = State


FEATURES = {"store": Adapter}
