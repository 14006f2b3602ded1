import logging

import pytest

from nvres.log import log


@pytest.fixture
def warnings(caplog):
    log.addHandler(caplog.handler)
    yield lambda: [r.getMessage() for r in caplog.records if r.levelno == logging.WARNING]
    log.removeHandler(caplog.handler)
