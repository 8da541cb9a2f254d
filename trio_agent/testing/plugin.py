"""The pytest plugin: two fixtures and an option. A test that asks for neither is left alone."""

import inspect
import random
from collections.abc import Generator
from typing import TYPE_CHECKING

import pytest

if TYPE_CHECKING:
    import trio.testing


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.getgroup("trio-agent").addoption(
        "--agent-seed",
        type=seed,
        default=0,
        metavar="N|random",
        help="the seed of the virtual_clock fixture (default: 0)",
    )


def seed(text: str) -> int | None:
    return None if text == "random" else int(text)


@pytest.fixture
def agent_seed(request: pytest.FixtureRequest) -> int:
    """The seed that `--agent-seed` gives. Parametrize this name to run a test with several."""
    given: int | None = request.config.getoption("--agent-seed")
    return random.SystemRandom().randrange(2**32) if given is None else given


@pytest.fixture
def virtual_clock(agent_seed: int) -> "trio.testing.MockClock":
    """A `seeded_clock`, on which pytest-trio runs the test that asks for it."""
    from .clock import seeded_clock

    return seeded_clock(agent_seed)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_setup(item: pytest.Item) -> Generator[None]:
    yield
    if not isinstance(item, pytest.Function) or not item.get_closest_marker("trio"):
        return
    if (clock := item.funcargs.get("virtual_clock")) is not None:
        names = inspect.signature(item.function).parameters
        if not any(item.funcargs.get(name) is clock for name in names):
            pytest.fail(
                "add virtual_clock to the test's own parameters: pytest-trio ignores a clock that "
                "only a fixture asks for, so this test would wait in real time",
                pytrace=False,
            )


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(
    item: pytest.Item,
) -> Generator[None, pytest.TestReport, pytest.TestReport]:
    report = yield
    used = getattr(item, "funcargs", None) or {}
    if report.failed and "agent_seed" in used:
        text = f"To repeat this run, pass --agent-seed={used['agent_seed']}"
        report.sections.append(("trio-agent seed", text))
    return report
