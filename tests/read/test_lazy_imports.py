import subprocess
import sys


def test_importing_trajstore_loads_no_slow_library():
    program = "import sys, trajstore; print(*{'pandas', 'zarr', 'torch'} & sys.modules.keys())"
    assert subprocess.check_output([sys.executable, "-c", program], text=True).split() == []
