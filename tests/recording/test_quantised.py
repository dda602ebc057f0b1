"""Runs `quantised.py` in a process that has the quantisation libraries."""

from tests.accelerator.test_devices import run
from tests.components import PARTS, need


def test_quantised_models():
    need((PARTS / "quantisation").is_dir(), "quantisation libraries")
    run(
        "-m", "pytest", "-q", "tests/recording/quantised.py", PYTHONPATH=str(PARTS / "quantisation")
    )
