"""How exactly a device multiplies float32 matrices."""

import threading
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

import torch

_lock = threading.Lock()
_callers_settings = ExitStack()
_depths: Counter[int] = Counter()  # of `full_precision`, in each thread that is inside it


@contextmanager
def full_precision() -> Iterator[None]:
    """Keep products in float32, whatever the caller has set. It also serves as a decorator."""
    own = Counter([threading.get_ident()])
    # The setting is the process's, so the last thread to leave puts it back.
    with _lock:
        if not +_depths:
            _callers_settings.enter_context(_products("highest"))
        _depths.update(own)
    try:
        with torch.autocast("cpu", enabled=False), torch.autocast("cuda", enabled=False):
            yield
    finally:
        with _lock:
            _depths.subtract(own)
            if not +_depths:
                _callers_settings.close()


def has_fast_bfloat16(device: torch.device) -> bool:
    """Whether a device multiplies bfloat16 several times faster than float32."""
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device) >= (8, 0)
    if device.type == "cpu":
        return torch.backends.mkldnn.is_available() and torch.cpu._is_avx512_bf16_supported()
    return device.type != "mps"


@contextmanager
def _products(precision: str) -> Iterator[None]:
    """torch has a setting for all backends, and a newer one for each. Both are put back."""
    backends = (torch.backends.cuda.matmul, torch.backends.mkldnn.matmul)  # type: ignore[attr-defined]
    own, shared = [backend.fp32_precision for backend in backends], "highest"
    with suppress(RuntimeError):  # The caller has used only the newer ones.
        shared = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision(precision)
    try:
        yield
    finally:
        torch.set_float32_matmul_precision(shared)
        for backend, setting in zip(backends, own, strict=True):
            backend.fp32_precision = setting
