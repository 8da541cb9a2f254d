"""Defining a tool, and running one call of it."""
