"""Places to keep runs: memory, SQLite and PostgreSQL, and the protocol for writing another."""

from .._core.store import (
    Commit as Commit,
    RunSummary as RunSummary,
    Store as Store,
    StoredJournal as StoredJournal,
)
from ._memory import MemoryStore as MemoryStore
from ._open import open_store as open_store
