"""The parts of `open_workspace`."""
