from itertools import count

import pytest

import trajstore


@pytest.fixture
def imported(tmp_path_factory):
    folder, numbers = tmp_path_factory.mktemp("imported"), count()

    def imported(source, **options):
        return trajstore.import_dataset(source, folder / str(next(numbers)), **options)

    return imported
