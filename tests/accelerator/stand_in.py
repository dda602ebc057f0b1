"""Two strict stand-in devices, "sim:0" and "sim:1". They compute on the CPU.

They refuse what CUDA refuses: mixed devices, `.numpy()` and the CPU's generators. They round
products as TF32 does whenever torch is allowed to, and count the waits that a GPU would cause. They
say nothing of kernels, streams or memory. An import cannot be undone, so use a process of its own.
"""

from types import SimpleNamespace

import torch
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import return_and_correct_aliasing
from torch.utils.backend_registration import (
    _DummyBackendModule,
    _setup_privateuseone_for_python_backend,
)

aten = torch.ops.aten
state = SimpleNamespace(has_float64=True, waits=0, rounded_products=0)

# Where each product has its two factors.
FACTORS = {aten.mm: 0, aten.bmm: 0, aten.addmm: 1, aten.addmm_: 1}
INDEXING = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}
# These need a value, or the size of their result, on the host.
WAITING = {aten._local_scalar_dense, aten.is_nonzero, aten.equal, aten.nonzero, aten.masked_select}
WAITING |= {aten._unique2, aten.unique_dim, aten.bincount, aten._linalg_eigh}


class Backend(_DummyBackendModule):
    def device_count(self):
        return 2

    def get_amp_supported_dtype(self):
        return [torch.bfloat16, torch.float16]

    def empty_cache(self):
        pass


class OnDevice(torch.Tensor):
    """A tensor that says it is on a device, and keeps its values in `host`."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, host, device):
        if host.dtype == torch.float64 and not state.has_float64:
            raise TypeError("This device, like Apple's, has no float64.")
        layout = {"strides": host.stride(), "storage_offset": host.storage_offset()}
        tensor = cls._make_wrapper_subclass(
            cls, host.shape, dtype=host.dtype, device=device, **layout
        )
        tensor.host = host
        return tensor

    @classmethod
    def __torch_dispatch__(cls, operation, types, args=(), kwargs=None):
        return compute(operation, *args, **kwargs or {})

    def __tensor_flatten__(self):  # With this, `Module.to` swaps parameters.
        return ["host"], self.device

    @staticmethod
    def __tensor_unflatten__(inner, device, size, stride):
        return OnDevice(inner["host"], device)

    def numpy(self, *, force=False):
        if not force:
            raise TypeError(f"A tensor on {self.device} is no array. Use `.cpu()` first.")
        return self.detach().cpu().numpy()

    def tolist(self):
        return self.cpu().tolist()

    def __deepcopy__(self, memo):
        return self.detach().clone()

    def __repr__(self):
        return f"OnDevice({self.host}, {self.device})"


def on_host(value):
    return value.host if isinstance(value, OnDevice) else value


def in_tf32(factor):
    bits = factor.contiguous().view(torch.int32)
    return ((bits + 2**12) & -(2**13)).view(torch.float32)


def device_of(operation, args, kwargs):
    """Where the result goes, or an error if the operands are not all in one place."""
    operands = [x for x in pytree.tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)]
    if operation.overloadpacket in INDEXING:  # A device's tensor takes the CPU's indices.
        indices = [index for index in args[1] if index is not None]
        state.waits += sum(index.is_cpu or index.dtype == torch.bool for index in indices)
        operands = [x for x in operands if not (x.is_cpu and any(x is i for i in indices))]
    devices = {x.device for x in operands if x.ndim or not x.is_cpu}
    if len(devices) > 1:
        raise RuntimeError(f"{operation} got tensors on {sorted(map(str, devices))}.")
    device = torch.device(kwargs.get("device") or devices.pop())
    if device.type == "cpu":
        return device
    if kwargs.get("generator") is not None:
        raise RuntimeError("The generator is the CPU's.")
    return torch.device("sim", device.index or 0)


def compute(operation, /, *args, **kwargs):
    if operation is aten.copy_.default:
        state.waits += args[0].is_cpu != args[1].is_cpu
        on_host(args[0]).copy_(on_host(args[1]))
        return args[0]
    kind, device = operation.overloadpacket, device_of(operation, args, kwargs)
    crosses = kind is aten._to_copy and args[0].device.type != device.type
    state.waits += crosses or kind in WAITING
    values, options = pytree.tree_map(on_host, (list(args), kwargs))
    if options.get("device") is not None:
        options["device"] = torch.device("cpu")
    if kind is aten.histc:  # CUDA counts integers too.
        values[0] = values[0].float()
    may_round = torch.backends.cuda.matmul.fp32_precision == "tf32"
    if may_round and kind in FACTORS and values[0].dtype == torch.float32:
        factors = slice(FACTORS[kind], FACTORS[kind] + 2)
        values[factors] = map(in_tf32, values[factors])
    state.rounded_products += kind in FACTORS and values[0].dtype == torch.bfloat16
    result = operation(*values, **options)
    if device.type == "cpu":
        return result
    result = pytree.tree_map_only(torch.Tensor, lambda host: OnDevice(host, device), result)
    has_operands = any(isinstance(x, torch.Tensor) for x in pytree.tree_leaves(args))
    return return_and_correct_aliasing(operation, args, kwargs, result) if has_operands else result


_setup_privateuseone_for_python_backend("sim", Backend())
torch.accelerator.empty_cache = lambda: None  # accelerate calls it, and there is no allocator
_library = torch.library.Library("aten", "IMPL")
_library.impl("_copy_from", lambda x, to, *_: compute(aten.copy_.default, to, x), "PrivateUse1")
for _factory in (
    *(aten.empty.memory_format, aten.empty_strided.default, aten.triu_indices.default),
    *(aten.arange.default, aten.arange.start, aten.arange.start_step, aten.eye.default, aten.eye.m),
):
    _library.impl(_factory, lambda *a, _own=_factory, **k: compute(_own, *a, **k), "PrivateUse1")
