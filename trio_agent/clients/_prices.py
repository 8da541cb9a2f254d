"""Working out what a reply cost, when its provider does not report it."""

import math
from collections.abc import Mapping
from types import ModuleType
from typing import Any

import attrs

from .._core.errors import logger
from .._core.model import Usage
from ._fields import Json, amount, label


def _rate(_: object, field: "attrs.Attribute[Any]", value: Any) -> None:
    if value is not None and not 0 <= value < math.inf:
        raise ValueError(f"{field.name} must be a price of zero or more, not {value!r}")


@attrs.frozen
class Price:
    """A model's prices, in US dollars for a million tokens.

    Raises:
        ValueError: A price is negative or not finite.
    """

    input: float = attrs.field(validator=_rate)
    """For input tokens that are neither read from the cache nor written to it."""
    output: float = attrs.field(validator=_rate)
    """For output tokens, including reasoning."""
    cached: float | None = attrs.field(default=None, validator=_rate)
    """For input tokens that are read from the cache. By default the same as `input`."""
    cache_write: float | None = attrs.field(default=None, validator=_rate)
    """For input tokens that are written to the cache. By default the same as `input`."""

    def cost(self, usage: Usage) -> float:
        """Return what `usage` costs, in US dollars."""
        fresh = max(0, usage.input_tokens - usage.cached_tokens - usage.cache_write_tokens)
        return (
            fresh * self.input
            + usage.cached_tokens * (self.input if self.cached is None else self.cached)
            + usage.cache_write_tokens
            * (self.input if self.cache_write is None else self.cache_write)
            + usage.output_tokens * self.output
        ) / 1e6


@attrs.define
class Billing:
    """What else a reply's price depends on, under the names that genai-prices uses."""

    units: dict[str, int] = attrs.Factory(dict)
    tier: dict[str, str] = attrs.Factory(dict)

    def note_tier(self, fields: Json) -> None:
        for key in ("service_tier", "speed"):
            if value := label(fields.get(key)):
                self.tier[key] = value


class PriceList:
    """Looks in the application's prices, then in those of genai-prices, if it is installed.

    By the time a price is looked up the reply has been paid for. So no failure of that library,
    such as a changed signature, is raised: the cost is unknown, and the failure is logged once.
    """

    def __init__(self, prices: Price | Mapping[str, Price] | None, provider: str | None) -> None:
        self._flat = prices if isinstance(prices, Price) else None
        given = {} if prices is None or isinstance(prices, Price) else prices
        if not isinstance(given, Mapping) or not all(isinstance(p, Price) for p in given.values()):
            raise TypeError("prices must be a Price, or a mapping of model names to Prices")
        self._by_model = dict(given)
        self._provider = provider
        self._table: ModuleType | None = None
        self._failure_logged = False

    def load(self) -> None:
        """Read the table, which is slow: call this in a thread."""
        if self._provider and not self._flat:
            try:
                import genai_prices.data
            except ImportError:
                return
            except Exception:
                self._log_failure()
                return
            self._table = genai_prices

    def cost(self, usage: Usage, billing: Billing, *models: str) -> float | None:
        """Return the cost for the first of `models` that has a price."""
        if not usage.total_tokens:  # The provider reported no usage, which is not the same as free.
            return None
        for model in models:
            if price := self._by_model.get(model, self._flat):
                return price.cost(usage)
        if self._table is None:
            return None
        for model in models:
            try:
                tokens = self._table.Usage(
                    input_tokens=usage.input_tokens,
                    cache_read_tokens=usage.cached_tokens,
                    cache_write_tokens=usage.cache_write_tokens,
                    output_tokens=usage.output_tokens,
                    **{unit: number for unit, number in billing.units.items() if number},
                )
                found = self._table.calc_price(
                    tokens, model, provider_id=self._provider, price_context=billing.tier
                )
                cost = amount(float(found.total_price))
            except (LookupError, ValueError):  # The table does not know this model or unit.
                continue
            except Exception:
                self._log_failure()
                continue
            return cost
        return None

    def _log_failure(self) -> None:
        if not self._failure_logged:
            self._failure_logged = True
            logger.warning("genai-prices failed, so costs may be unknown", exc_info=True)
