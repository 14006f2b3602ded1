"""A pytest plugin that lets tests of `nvres-run` run side by side on an older torch."""

import pytest

from nvres.ports import reserved_port


@pytest.fixture(autouse=True)
def own_master_port(monkeypatch):
    """With torch 2.11, every launcher that is given no port takes 29500."""
    with reserved_port() as port:
        monkeypatch.setenv("PET_MASTER_PORT", str(port))
        yield
