import pytest

from tests.write.editing.stores import pieced


@pytest.fixture(autouse=True)
def _no_sync(no_sync):
    pass


@pytest.fixture
def store(path):
    return pieced(path)
