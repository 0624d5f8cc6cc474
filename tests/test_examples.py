"""The examples, run as their users run them."""

import re
import subprocess
import sys
from pathlib import Path

from tests.convert.importing.sources import toy_lerobot
from tests.optional import needs

CAMERA = Path(__file__).parents[1] / "examples/camera.py"


def run_example(script, *arguments):
    """What it prints, and the losses in that."""
    output = subprocess.check_output([sys.executable, script, *arguments], text=True)
    return output, [float(loss) for loss in re.findall(r"loss (\S+)", output)]


def test_the_camera_example_learns_from_its_own_recording():
    output, losses = run_example(CAMERA)
    assert "MB on disk" in output
    assert losses[-1] < losses[0] / 10


def test_the_camera_example_learns_from_a_lerobot_dataset(tmp_path):
    toy_lerobot(tmp_path / "arm", "v3.0", [20, 30])
    output, losses = run_example(CAMERA, tmp_path / "arm")
    assert "from observation/images/top at 48x48" in output
    assert losses[-1] < losses[0] / 10


@needs("rosbags")
def test_the_bag_example_learns_from_its_own_recordings():
    output, losses = run_example(CAMERA.with_name("bag.py"))
    assert "['shoulder', 'elbow']" in output
    assert losses[-1] < losses[0] / 10
