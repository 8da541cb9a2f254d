"""Places to keep runs: memory, SQLite and PostgreSQL, and the protocol for writing another."""

from .._core.commits import (
    CancelRequest as CancelRequest,
    Commit as Commit,
    Delivery as Delivery,
    RunSummary as RunSummary,
    StoredJournal as StoredJournal,
)
from .._core.errors import RunConflictError as RunConflictError, StoreError as StoreError
from .._core.run import RunStatus as RunStatus
from .._core.store import Store as Store
from ._follow import (
    RunUpdate as RunUpdate,
    follow_run as follow_run,
)
from ._memory import MemoryStore as MemoryStore
from ._open import open_store as open_store
from ._recover import recover_runs as recover_runs
