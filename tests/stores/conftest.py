import contextlib

import pytest

from trio_agent.stores import MemoryStore, open_store

from .postgres import Server

DATABASES = ["sqlite", pytest.param("postgres", marks=pytest.mark.server)]


@pytest.fixture(scope="package")
def postgres():
    with Server() as server:
        yield server


def new_url(request):
    if request.param == "postgres":
        return request.getfixturevalue("postgres").new_database()
    return f"sqlite:///{request.getfixturevalue('tmp_path')}/runs.db"


@pytest.fixture(params=DATABASES)
def url(request):
    """An empty database of each kind."""
    return new_url(request)


@pytest.fixture(params=["memory", *DATABASES])
def opener(request):
    """Opens a store of each kind, given `open_store`'s options."""
    if request.param == "memory":
        return lambda **options: contextlib.nullcontext(MemoryStore(**options))
    url = new_url(request)
    return lambda **options: open_store(url, **options)
