import os
import pickle
import subprocess
from pathlib import Path

import pytest


@pytest.fixture
def lerobot(tmp_path):
    """Reads exports with the real LeRobot, which lives in an environment of its own."""
    if not (python := os.environ.get("TRAJSTORE_LEROBOT_PYTHON")):
        pytest.skip("TRAJSTORE_LEROBOT_PYTHON names no Python with LeRobot")

    def read(*roots, stride=1):
        script, out = Path(__file__).with_name("read_lerobot.py"), tmp_path / "read.pickle"
        offline = {"HF_HUB_OFFLINE": "1", "HF_HOME": str(tmp_path / "hf"), "PYTHONPATH": ""}
        subprocess.run(
            [python, script, out, str(stride), *roots], env=os.environ | offline, check=True
        )
        return pickle.loads(out.read_bytes())

    return read
