"""The stand-in's tensors: host memory that torch takes for a device's, and that only the stream
reads or writes. An operator allocates its results at once, and computes them with the CPU's kernel
when its turn comes.
"""

import functools

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from tests.gpu.stand_in.stream import STREAM

NAME = "standin"
GENERATOR = torch.Generator()
aten = torch.ops.aten

_CPU = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
_NEED_VALUES = {torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output}
LOCKED = {}
"""The memory that cudaHostRegister has pinned."""
_libraries = []
_shapes = {}


def register():
    everything, named = torch.library.Library("_", "IMPL"), torch.library.Library("aten", "IMPL")
    everything.fallback(_operator, "PrivateUse1")
    for name, kernel in {
        "empty.memory_format": _empty,
        "empty_strided": _empty_strided,
        "resize_": _resize,
        "_copy_from": _copy,
        "_to_copy": _to_copy,
        "native_dropout": _dropout,
        "native_dropout_backward": lambda gradient, mask, scale: gradient * mask * scale,
        # Its `out` form, which torch would pick, resizes the result twice.
        "mse_loss": functools.partial(_operator, aten.mse_loss.default),
        "record_stream": lambda tensor, stream: None,
    }.items():
        named.impl(name, kernel, "PrivateUse1")
    _libraries.extend((everything, named))
    Tensor.pin_memory = lambda tensor: _pinned(tensor.clone())
    torch.serialization.register_package(0, lambda storage: None, _load)
    reduce = Tensor.__reduce_ex__
    Tensor.__reduce_ex__ = lambda it, n: reduce(it.cpu() if it.device.type == NAME else it, n)


def _load(storage, location):
    """A tensor is saved as the CPU's, and stays that whatever `map_location` says."""
    return storage if location.startswith(NAME) else None


def on_host(tensor):
    """The same memory as a CPU tensor."""
    memory = tensor.untyped_storage().memory
    alias = torch.empty(0, dtype=tensor.dtype, device="cpu")
    return alias.set_(memory, tensor.storage_offset(), tensor.shape, tensor.stride())


def _pinned(tensor):
    tensor.untyped_storage().is_page_locked = True
    return tensor


def _is_pinned(tensor):
    is_locked = any(tensor.data_ptr() in each for each in list(LOCKED.values()))
    return is_locked or hasattr(tensor.untyped_storage(), "is_page_locked")


def lock(address, size, flags):
    LOCKED[address] = range(address, address + size)
    return 0


def unlock(address):
    del LOCKED[address]
    return 0


def _place(tensor, size, stride):
    """Gives it new memory."""
    STREAM.start()
    span = 1 + sum((n - 1) * step for n, step in zip(size, stride, strict=True))
    memory = torch.zeros(span if all(size) else 0, dtype=tensor.dtype, device="cpu")
    storage = torch._C._construct_storage_from_data_pointer(
        memory.data_ptr(), torch.device(NAME, 0), memory.nbytes
    )
    storage.memory = memory.untyped_storage()
    storage.resizable = lambda: True  # As with CUDA, the memory is torch's own.
    return aten.set_.source_Storage_storage_offset.redispatch(
        _CPU, tensor, storage, 0, size, stride
    )


def _empty_strided(size, stride, dtype=None, **_):
    blank = torch._C._acc.create_empty_tensor((0,), dtype or torch.get_default_dtype())
    return _place(blank, size, stride)


def _empty(size, dtype=None, memory_format=None, **_):
    stride = torch.empty(size, device="meta", memory_format=memory_format).stride()
    return _empty_strided(size, stride, dtype)


def _resize(tensor, size, memory_format=None):
    if list(tensor.shape) == list(size):
        return tensor
    return _place(tensor, size, torch.empty(size, device="meta").stride())


def _copy(source, target, non_blocking=False):
    """As with CUDA, only a copy to or from pinned memory happens behind the caller's back."""
    host = next((each for each in (source, target) if each.is_cpu), None)
    later = host is None or (non_blocking and _is_pinned(host))
    if host is source and not later:
        source = source.clone()
    into, out_of = (each.detach() if each.is_cpu else on_host(each) for each in (target, source))
    STREAM.launch(lambda: into.data.copy_(out_of))
    if not later and (host is target or not non_blocking):
        STREAM.synchronize()
    return target


def _to_copy(tensor, dtype=None, device=None, non_blocking=False, memory_format=None, **_):
    layout = memory_format or torch.preserve_format
    copy = torch.empty_like(tensor, dtype=dtype, device=device, memory_format=layout)
    if copy.is_meta:
        return copy
    return _copy(tensor, _pinned(copy) if non_blocking and copy.is_cpu else copy, non_blocking)


def _dropout(tensor, share, train):
    mask = torch.empty_like(tensor).bernoulli_(1 - share)
    return tensor * mask / (1 - share), mask.bool()


def _operator(op, *args, **kwargs):
    if op.is_view or op.overloadpacket is aten.set_:
        return op.redispatch(_CPU, *args, **kwargs)
    args = _numbers_as_tensors(op, args)
    if torch.Tag.nondeterministic_seeded in op.tags:
        return _random(op, args, kwargs)
    if _NEED_VALUES.intersection(op.tags):
        STREAM.synchronize()
        results = _call_on_host(op, args, kwargs)()
        return tree_map_only(Tensor, lambda result: result.to(NAME), results)
    written = _written(op, args, kwargs)
    if written and len(written) >= len(op._schema.returns):
        _size_outputs(op, args, kwargs, written)
        STREAM.launch(_call_on_host(op, args, kwargs))
        return (None, written[0], tuple(written))[min(len(op._schema.returns), 2)]
    results = tree_map_only(
        Tensor,
        lambda like: _empty_strided(like.shape, like.stride(), like.dtype),
        _on_meta(op, args, kwargs),
    )
    call, targets = _call_on_host(op, args, kwargs), tree_leaves(_hosted(results))

    def compute():
        for target, result in zip(targets, tree_leaves(call()), strict=True):
            if target is not None and result is not None and result.numel():
                target.copy_(result)

    STREAM.launch(compute)
    return results


def _numbers_as_tensors(op, args):
    """Torch hands Python a number where C++ had wrapped it in a tensor."""
    return [
        torch.tensor(value, dtype=type(value))
        if wants and isinstance(value, int | float)
        else value
        for value, wants in zip(args, _wants_tensor(op), strict=False)
    ]


@functools.cache
def _wants_tensor(op):
    return [str(each.type) == "Tensor" for each in op._schema.arguments]


def _random(op, args, kwargs):
    """Those that fill a tensor. As on a GPU, the generator moves on at the launch."""
    drawn = torch.empty_like(args[0], device="cpu")
    op(drawn, *args[1:], **kwargs | {"generator": GENERATOR})
    return _copy(drawn, args[0], non_blocking=True)


def _written(op, args, kwargs):
    return [args[n] if n < len(args) else kwargs[name] for n, name in _written_places(op)]


@functools.cache
def _written_places(op):
    arguments = enumerate(op._schema.arguments)
    return [(n, each.name) for n, each in arguments if each.alias_info and each.alias_info.is_write]


def _size_outputs(op, args, kwargs, written):
    """An `out` argument may come empty, for the kernel to resize."""
    if any(isinstance(each, Tensor) and each.numel() == 0 for each in written):
        for output, like in zip(written, tree_leaves(_on_meta(op, args, kwargs)), strict=False):
            _resize(output, like.shape)


def _on_meta(op, args, kwargs):
    def outline(tensor):
        return tensor.shape, tensor.stride(), tensor.dtype

    def blank(tensor):
        return torch.empty_strided(*outline(tensor)[:2], dtype=tensor.dtype, device="meta")

    key = op, repr(_mapped(outline, args)), repr(_mapped(outline, kwargs))
    if key not in _shapes:
        _shapes[key] = op(*_mapped(blank, args), **_mapped(blank, kwargs))
    return _shapes[key]


def _call_on_host(op, args, kwargs):
    return functools.partial(op, *_hosted(args), **_hosted(kwargs))


def _hosted(values):
    return _mapped(lambda each: each.clone() if each.is_cpu else on_host(each), values)


def _mapped(convert, value):
    """Several times quicker than torch's pytree, which matters for every launch."""
    if isinstance(value, Tensor):
        return convert(value)
    if isinstance(value, dict):
        return {key: _mapped(convert, item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_mapped(convert, item) for item in value]
    return value
