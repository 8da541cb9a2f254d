"""The agent, its loop and its turns. docs/architecture.md follows one run through these files."""
