import attrs
import pytest

from trio_agent.stores import MemoryStore
from trio_agent.testing.conformance import check_store


async def test_every_store_passes_the_conformance_suite_and_is_left_empty(opener):
    await check_store(lambda lease: opener(lease=lease))
    async with opener() as store:
        assert await store.list() == []


class Sloppy(MemoryStore):
    async def commit(self, commit):
        if commit.entries:  # forgets renewals, and takes any owner for the right one
            await super().commit(attrs.evolve(commit, owner="anyone"))

    async def list(self, *, limit=100, **filters):
        return await super().list(limit=limit, **filters)


async def test_the_conformance_suite_names_each_rule_that_a_store_breaks():
    with pytest.raises(AssertionError) as caught:
        await check_store(Sloppy)
    report = str(caught.value)
    assert "only the owner appends" in report
    assert "an empty commit renews the lease" in report
    assert "listing hides no run" in report
    assert "metadata matches" not in report
