"""The shop's own database. It decides whose an order is, and pays each refund only once."""

import contextlib
import sqlite3
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import attrs

from trio_agent import ToolError

SCHEMA = """
CREATE TABLE IF NOT EXISTS orders (
    number TEXT PRIMARY KEY, customer TEXT, item TEXT, dollars INT, status TEXT, refund_key TEXT
);
CREATE INDEX IF NOT EXISTS orders_by_customer ON orders (customer);
"""
SAMPLES = [
    (1042, "stoneware teapot", 48, "delivered on Monday"),
    (1077, "linen apron", 32, "out for delivery"),
]


@attrs.frozen
class Account:
    """One customer's orders, and no one else's. The methods block, so call them in a thread."""

    database: Path
    customer: str

    def open(self) -> list[dict[str, Any]]:
        """List the orders. A new customer is given two samples, with numbers of their own."""
        with self._transaction() as db:
            if not self._orders(db):
                (count,) = db.execute("SELECT count(DISTINCT customer) FROM orders").fetchone()
                rows = [(str(n + 100 * count), self.customer, *rest) for n, *rest in SAMPLES]
                db.executemany("INSERT INTO orders VALUES (?, ?, ?, ?, ?, NULL)", rows)
            return self._orders(db)

    def find(self, order: str) -> dict[str, Any]:
        """Raises `ToolError` alike for an order that does not exist and for someone else's."""
        with self._transaction() as db:
            for each in self._orders(db):
                if each["order"] == order:
                    return each
        raise ToolError(f"There is no order {order} on your account.")

    def refund(self, order: str, key: str) -> None:
        """Pay an order back. Repeating that with the same `key` does nothing more."""
        with self._transaction() as db:
            changed = db.execute(
                "UPDATE orders SET refund_key = :key, status = 'refunded' WHERE number = :order"
                " AND customer = :customer AND coalesce(refund_key, :key) = :key",
                {"key": key, "order": order, "customer": self.customer},
            )
            if not changed.rowcount:
                raise ToolError(f"Order {order} has already been refunded.")

    def _orders(self, db: sqlite3.Connection) -> list[dict[str, Any]]:
        query = 'SELECT number AS "order", item, dollars, status FROM orders WHERE customer = ?'
        return [dict(row) for row in db.execute(query, [self.customer])]

    @contextlib.contextmanager
    def _transaction(self) -> Iterator[sqlite3.Connection]:
        with contextlib.closing(sqlite3.connect(self.database)) as db, db:
            db.row_factory = sqlite3.Row
            db.executescript(SCHEMA)
            db.execute("BEGIN IMMEDIATE")
            yield db
