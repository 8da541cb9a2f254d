"""The `trio-agent` command. It uses public names only."""
