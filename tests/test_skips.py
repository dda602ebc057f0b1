import os
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.parametrize("workers", ["0", "1"])
@pytest.mark.parametrize(("allowed", "status"), [("no GPU", 0), ("no network", 1)])
def test_only_an_allowed_skip_passes(tmp_path, workers, allowed, status):
    (tmp_path / "test_one.py").write_text("import pytest\ndef test(): pytest.skip('no GPU')")
    options = ["-p", "tests.skips", "-p", "xdist", "-n", workers, "--allow-skip", allowed]
    paths = {"PYTHONPATH": str(Path(__file__).parents[1]), "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    done = subprocess.run(
        [sys.executable, "-m", "pytest", *options],
        cwd=tmp_path,
        env=os.environ | paths,
        capture_output=True,
        text=True,
    )
    assert done.returncode == status
    assert ("Unexpected skip of test_one.py::test: no GPU" in done.stdout) == bool(status)
