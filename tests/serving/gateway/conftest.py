import pytest
from loguru import logger


@pytest.fixture
def logs():
    lines = []
    sink = logger.add(lines.append, format="{message}")
    yield lines
    logger.remove(sink)
