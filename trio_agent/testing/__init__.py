"""Tools for testing agents and tools."""

from .scripted import ScriptedClient as ScriptedClient
