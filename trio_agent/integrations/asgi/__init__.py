"""Serve an agent to browsers, over AG-UI or the AI SDK's UI message stream, as an ASGI app."""

try:
    import starlette as _starlette  # noqa: F401
except ImportError as error:
    raise ImportError("the web app needs Starlette: pip install 'trio-agent[asgi]'") from error

from ._app import (
    AgentApp as AgentApp,
    CallerOf as CallerOf,
    Identify as Identify,
    create_app as create_app,
)
from ._caller import Caller as Caller, Power as Power
from ._encoder import Secret as Secret
