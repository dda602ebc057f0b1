"""How exactly a device multiplies float32 matrices."""

import threading
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

import torch
from jaxtyping import Float
from torch import Tensor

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


@contextmanager
def tensor_cores() -> Iterator[None]:
    """Inside `full_precision`: let products round their factors to 11 bits, as TF32 does."""
    # Another thread's products may need all their bits.
    with _lock, _products("high" if len(+_depths) == 1 else "highest"):
        yield


def has_tensor_cores(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device) >= (8, 0)
    return device.type not in ("cpu", "mps")


def in_two_parts(x: Float[Tensor, "row d"]) -> Float[Tensor, "two_rows d"]:
    """The 11 leading bits of each value, above what is left. Tensor cores keep 22 of their sum."""
    leading = (x.contiguous().view(torch.int32) & -(2**13)).view(torch.float32)
    return torch.cat([leading, x - leading])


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
