"""Serve an agent to browsers: AG-UI over server-sent events, as an ASGI app that runs on Trio."""

try:
    import starlette as _starlette  # noqa: F401
except ImportError as error:
    raise ImportError("the web app needs Starlette: pip install 'trio-agent[asgi]'") from error

from ._app import AgentApp as AgentApp, create_app as create_app
from ._caller import Caller as Caller
