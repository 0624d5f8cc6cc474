"""A plugin that skips the tests which import an optional package that is not installed."""

from contextlib import contextmanager
from importlib.util import find_spec

import pytest

OPTIONAL = """
    aiohttp ale_py array_record boto3 botocore cv2 duckdb flask gcsfs grpc gymnasium huggingface_hub
    jax lz4 matplotlib mcap minari ml_dtypes moto playwright plotly polars ray rosbags ruamel s3fs
    stable_baselines3 tensordict tensorstore torchdata torchrl waitress
"""
ABSENT = {name for name in OPTIONAL.split() if find_spec(name) is None}


def needs(*names):
    """A mark for a test that imports these packages in another process."""
    absent = sorted(ABSENT.intersection(names))
    return pytest.mark.skipif(bool(absent), reason=f"{', '.join(absent)} is not installed")


@contextmanager
def _skip_if_absent():
    try:
        yield
    except Exception as error:
        cause = error
        while cause is not None:  # pytest and trajstore raise their own errors from the import's.
            if isinstance(cause, ModuleNotFoundError) and cause.name in ABSENT:
                pytest.skip(f"{cause.name} is not installed", allow_module_level=True)
            cause = cause.__cause__
        raise


class _Module(pytest.Module):
    def collect(self):
        with _skip_if_absent():
            return super().collect()


def pytest_pycollect_makemodule(module_path, parent):
    return _Module.from_parent(parent, path=module_path)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_setup():
    with _skip_if_absent():
        return (yield)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call():
    with _skip_if_absent():
        return (yield)
