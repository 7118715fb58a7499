"""A device called cuda:0 on any machine. Its arithmetic is the CPU's, and it refuses to mix devices as CUDA does."""

import torch
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree

CUDA = torch.device("cuda:0")
_MOVING = {"to", "cpu", "cuda", "type_as"}
_INDEXING = {"__getitem__", "__setitem__"}
_ACROSS_DEVICES = {"copy_", "_has_compatible_shallow_copy_type", "__set__", *_MOVING}


def is_on_cuda(tensor):
    """Kept on the storage, so that views and parameters follow their data."""
    with torch._C.DisableTorchFunction():
        return not tensor.is_meta and hasattr(tensor.untyped_storage(), "is_on_cuda")


def _tensors_in(tree):
    return [leaf for leaf in _pytree.tree_leaves(tree) if isinstance(leaf, torch.Tensor) and not leaf.is_meta]


def _device_type(value):
    if isinstance(value, torch.device):
        return value.type
    return value.partition(":")[0] if isinstance(value, str) and value.startswith(("cpu", "cuda", "meta")) else None


def _refuse_mixing(name, arguments):
    tensors = _tensors_in(arguments)
    if not any(map(is_on_cuda, tensors)) or name in _ACROSS_DEVICES:
        return
    if name in ("numpy", "__array__"):
        raise TypeError("can't convert cuda:0 device type tensor to numpy")
    if name in _INDEXING:
        target, index, *values = arguments[0]
        if not is_on_cuda(target) and any(map(is_on_cuda, _tensors_in(index))):
            raise RuntimeError("indices should be either on cpu or on the same device as the indexed tensor")
        by_slices = all(isinstance(part, (slice, int)) for part in (index if isinstance(index, tuple) else (index,)))
        tensors = [] if by_slices else [target, *_tensors_in(values)]
    if len({is_on_cuda(tensor) for tensor in tensors if tensor.ndim or is_on_cuda(tensor)}) > 1:
        raise RuntimeError(f"{name}: expected all tensors to be on the same device, but found cuda:0 and cpu")


def _result_is_on_cuda(name, arguments):
    named = [kind for kind in map(_device_type, _pytree.tree_leaves(arguments)) if kind]
    tensors = _tensors_in(arguments)
    if named or name in ("cpu", "cuda"):
        return "cuda" in (*named, name)
    if name in _MOVING and tensors:
        return is_on_cuda(tensors[-1])
    return is_on_cuda(tensors[0]) if name == "copy_" and tensors else any(map(is_on_cuda, tensors))


class StandInCuda(TorchFunctionMode):
    """It acts on the thread that enters it."""

    def __init__(self):
        super().__init__()
        self.operations = 0
        """Those that ran on the device."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        name, arguments = getattr(function, "__name__", ""), (args, kwargs or {})
        if function == torch.Tensor.device.__get__ and is_on_cuda(args[0]):
            return CUDA
        if function is torch.device or name in ("_parse_to", "__get__"):
            return function(*args, **arguments[1])
        _refuse_mixing(name, arguments)
        on_cuda = _result_is_on_cuda(name, arguments)
        real_args, real_kwargs = _pytree.tree_map(lambda it: "cpu" if _device_type(it) == "cuda" else it, arguments)
        result = (torch.Tensor.cpu if name == "cuda" else function)(*real_args, **real_kwargs)
        if name in _MOVING and not result.is_meta and is_on_cuda(args[0]) != on_cuda:
            result = result.clone()
        if on_cuda:
            self.operations += 1
            for tensor in _tensors_in(result):
                tensor.untyped_storage().is_on_cuda = True
        return result
