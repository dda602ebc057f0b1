import pytest

from tests.horizon.planted import planted_study, sweep


@pytest.fixture(scope="session")
def study(tmp_path_factory):
    """A store and its runs, with a look-ahead of 2."""
    path = tmp_path_factory.mktemp("planted") / "store"
    return planted_study(path, 2, model="planted", tasks=60, rollouts=6, steps=12)


@pytest.fixture(scope="session")
def result(study):
    return sweep(*study)
