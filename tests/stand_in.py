"""A second device whose memory is the CPU's. It holds values, and raises wherever a GPU would.

Importing this registers the device for the whole process, so only ``tests.device_worker`` does.
"""

from functools import partial
from numbers import Number

import torch
from torch.utils._pytree import tree_flatten, tree_map
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

_setup_privateuseone_for_python_backend("standin")
DEVICE = torch.device("standin", 0)
aten, ON_CPU = torch.ops.aten, torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
ACROSS = {aten._copy_from.default, aten._copy_from_and_resize.default}
CPU_INDICES = {"index", "index_put_", "_index_put_impl_"}
"""As on CUDA, a list of indices may lie on the CPU."""
LACKS = set()
"""Types that the device refuses, as Apple's MPS does float64."""
WAITS = {"_local_scalar_dense", "nonzero", "masked_select", "equal", "_unique2", "bincount"}
waits = []
"""The operations so far for which the host would have waited for a GPU."""


def ours(value):
    return isinstance(value, torch.Tensor) and value.device.type == DEVICE.type


def pointed(tensor, storage, like):
    place = storage, like.storage_offset(), like.shape, like.stride()
    aten.set_.source_Storage_storage_offset.redispatch(ON_CPU, tensor, *place)
    return tensor


def on_host(value):
    """Return a CPU tensor over the same memory."""
    if not ours(value):
        return torch.device("cpu") if value is DEVICE or isinstance(value, torch.device) else value
    memory = getattr(value.untyped_storage(), "memory", None)
    if memory is None:
        return torch.empty(value.shape, dtype=value.dtype, device="cpu")
    return pointed(torch.empty(0, dtype=value.dtype, device="cpu"), memory, value)


def on_device(host, tensor=None):
    if host.dtype in LACKS:
        raise TypeError(f"{DEVICE} has no {host.dtype}")
    return pointed(
        torch._C._acc.create_empty_tensor((0,), host.dtype) if tensor is None else tensor,
        over(host.untyped_storage()),
        host,
    )


def over(memory):
    storage = torch._C._construct_storage_from_data_pointer(memory.data_ptr(), DEVICE, memory.nbytes())
    storage.memory = memory
    return storage


def cloned(storage, clone=torch.UntypedStorage.clone):
    """The device has no allocator, which ``deepcopy`` would ask for a storage."""
    return over(clone(storage.memory)) if hasattr(storage, "memory") else clone(storage)


def run(op, *args, **kwargs):
    name, given = op.overloadpacket.__name__, tree_flatten((args, kwargs))[0]
    masked = name == "index" and any(each is not None and each.dtype == torch.bool for each in args[1])
    if name in WAITS or masked or (op in ACROSS and not ours(args[1])):
        waits.append(name)
    if op in ACROSS:
        on_host(args[1]).copy_(on_host(args[0]))
        return args[1]
    if op.is_view or name == "set_":
        return op.redispatch(ON_CPU, *args, **kwargs)
    checked = tree_flatten((args[0], args[2:]))[0] if name in CPU_INDICES else given
    if any(isinstance(each, torch.Tensor) and each.ndim and not ours(each) for each in checked):
        raise RuntimeError(f"{name} expected all tensors on one device, but found {DEVICE} and cpu")
    if any(isinstance(each, torch.Generator) for each in given):
        raise RuntimeError(f"{name} on {DEVICE} was given a generator of the CPU")
    hosts = {id(each): on_host(each) for each in given if ours(each)}
    args, kwargs = tree_map(lambda each: hosts[id(each)] if ours(each) else on_host(each), (args, kwargs))
    # A number in a tensor's place arrives unwrapped, and then needs another overload.
    bare = any(
        str(each.type) == "Tensor" and isinstance(value, Number)
        for each, value in zip(op._schema.arguments, args, strict=False)
    )
    with torch.device("cpu"):
        result = (op.overloadpacket if bare else op)(*args, **kwargs)
    written = {id(hosts[id(each)]): each for each in given if ours(each)}

    def back(value):
        if not isinstance(value, torch.Tensor):
            return value
        if (own := written.get(id(value))) is None:
            return on_device(value)
        return (
            own
            if (own.shape, own.stride(), own.data_ptr()) == (value.shape, value.stride(), value.data_ptr())
            else on_device(value, own)
        )

    return tree_map(back, result)


def convolution_backward(upstream, x, weight, *rest):
    *shape, wanted = rest
    return run(aten.convolution_backward.default, upstream, x, weight, [len(weight)], *shape, wanted)


torch.UntypedStorage.clone = cloned
convolutions = torch.library.Library("aten", "IMPL")
convolutions.impl("convolution_overrideable", partial(run, aten.convolution.default), "PrivateUse1")
convolutions.impl("convolution_backward_overrideable", convolution_backward, "PrivateUse1")
library = torch.library.Library("_", "IMPL")
library.fallback(run, "PrivateUse1")
