import pytest

from trio_agent.testing import seeded_clock


@pytest.fixture
def clock():
    """Virtual time that leases, deadlines and timestamps follow too."""
    return seeded_clock()
