import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.skipif(sys.platform == "win32", reason="needs mprotect")
@pytest.mark.slow
@pytest.mark.parametrize(
    ("kernels", "products"),
    [
        ("floats", 1000),
        ("int8", 400),
        ("matrices", 250),
        ("images", 250),
        ("masks", 100),
        ("attention", 700),
    ],
)
def test_no_kernel_strays_outside_its_buffers(kernels, products):
    command = [sys.executable, "-X", "faulthandler", "-m", "tests.kernels.guarded", kernels]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert int(done.stdout) > products
