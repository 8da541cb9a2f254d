"""Defining a tool, and what a tool sees while it runs."""
