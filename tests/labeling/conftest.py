import pytest

from tests.components import BUSYBOX, DEBIAN, PODMAN, need_podman


@pytest.fixture(params=["bubblewrap", DEBIAN, BUSYBOX])
def environment(request):
    """bubblewrap, and Podman with GNU's tools and with BusyBox's."""
    if request.param == "bubblewrap":
        return "bubblewrap"
    need_podman()
    return PODMAN | {"image": request.param}
