"""Where the scripts in .ci/ install the programs that tests start."""

import os
from pathlib import Path

CACHE = Path(os.environ.get("TRIO_AGENT_CACHE") or Path.home() / ".cache/trio-agent")
