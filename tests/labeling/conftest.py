import pytest

from tests.labeling.toy import CONTAINERS


@pytest.fixture(params=["bubblewrap", "container"])
def environment(request, tmp_path_factory):
    """Each of the two ways in which a workspace is reached."""
    if request.param == "bubblewrap":
        return "bubblewrap"
    return CONTAINERS | {"image": str(tmp_path_factory.mktemp("image"))}
