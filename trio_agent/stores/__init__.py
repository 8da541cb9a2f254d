"""Places to keep runs: memory, SQLite and PostgreSQL, and the protocol for writing another."""

from .._core.errors import RunConflictError as RunConflictError, StoreError as StoreError
from .._core.run import RunStatus as RunStatus
from .._core.store import (
    Commit as Commit,
    RunSummary as RunSummary,
    Store as Store,
    StoredJournal as StoredJournal,
)
from ._follow import (
    RunUpdate as RunUpdate,
    follow_run as follow_run,
)
from ._memory import MemoryStore as MemoryStore
from ._open import open_store as open_store
from ._recover import recover_runs as recover_runs
