import os
import subprocess
from pathlib import Path

import matplotlib
import pytest

from tests.cluster.local import LOOPBACK_ONLY
from tests.components import Images

matplotlib.use("Agg")
os.environ |= LOOPBACK_ONLY  # Ray reads these when it is first imported
os.environ["LITELLM_LOCAL_MODEL_COST_MAP"] = "True"  # or it fetches its price list
if "PYTEST_XDIST_WORKER" in os.environ:
    os.environ["OMP_NUM_THREADS"] = "1"  # the workers already fill the cores


@pytest.fixture(scope="session")
def shared():
    """The folder of other people's data files that may lie beside the checkout."""
    folder = Path(__file__).parents[2] / "shared"
    if not folder.is_dir():
        pytest.skip("no ../shared folder")
    return folder


@pytest.fixture(autouse=True)
def same_thread_count():
    """UMAP changes torch's thread count, and with it the rounding of results compared exactly."""
    import torch  # only now that OMP_NUM_THREADS is set

    threads = torch.get_num_threads()
    yield
    torch.set_num_threads(threads)


@pytest.fixture
def small_disk(tmp_path):
    """A file system of 8 MB and 600 files."""
    folder = tmp_path / "small"
    folder.mkdir()
    mount = ["mount", "-t", "tmpfs", "-o", "size=8m,nr_inodes=600", "tmpfs", folder]
    if subprocess.run(mount, capture_output=True).returncode:
        pytest.skip("cannot mount a small disk")
    yield folder
    subprocess.run(["umount", "--lazy", folder], check=True)


@pytest.fixture
def image_of():
    """Makes a Podman image that holds a folder's files."""
    images = Images()
    yield images
    images.remove()
