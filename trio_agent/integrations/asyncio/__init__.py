"""Run agents from asyncio or from plain code, on a Trio thread of their own."""

from ._blocking import BlockingBridge as BlockingBridge, BlockingStream as BlockingStream
from ._bridge import AsyncioStream as AsyncioStream, Bridge as Bridge
from ._loops import call_asyncio as call_asyncio
from ._thread import BridgeClosedError as BridgeClosedError
from ._tool import asyncio_tool as asyncio_tool
