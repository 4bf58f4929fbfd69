"""GPUs on a CPU: each tensor's memory carries a device's name, and torch's rules for devices are enforced."""

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

CPU = torch.device("cpu")
MAY_MIX = {"backward", "broadcast_tensors", "copy_", "expand_as", "view_as", "type_as", "__set__"}


def device_of(tensor):
    return torch.device("meta") if tensor.is_meta else getattr(tensor.untyped_storage(), "pretended", CPU)


def _named(device):
    device = torch.device("cuda", device) if isinstance(device, int) else torch.device(device)
    return torch.device(device.type, device.index or 0) if device.type in ("cuda", "mps") else device


def _placed(tensor, device):
    if device.type == "mps" and tensor.dtype == torch.float64:
        raise TypeError("MPS has no float64")
    if not tensor.is_meta:
        tensor.untyped_storage().pretended = device
    return tensor


def _moved(tensor, *targets, device=None, dtype=None, copy=False, **_):
    for target in targets:
        if torch.is_tensor(target):
            device, dtype = device_of(target), target.dtype
        elif isinstance(target, torch.dtype):
            dtype = target
        elif target is not None and not isinstance(target, bool):
            device = target
    device, dtype = device_of(tensor) if device is None else _named(device), dtype or tensor.dtype
    if device.type == "meta":
        return tensor.to("meta", dtype)
    return _placed(tensor.to(dtype=dtype, copy=copy or device != device_of(tensor)), device)


class PretendDevices(TorchFunctionMode):
    """`used` holds the devices on which a linear layer has run."""

    def __init__(self):
        super().__init__()
        self.used = set()

    def __torch_function__(self, function, types, args=(), kwargs=None):
        name, kwargs, attribute = (
            getattr(function, "__name__", ""),
            dict(kwargs or {}),
            getattr(function, "__self__", None),
        )
        if name == "__get__" and attribute is torch.Tensor.device:
            return device_of(args[0])
        if name in ("to", "cpu"):
            return _moved(*args, *[CPU] * (name == "cpu"), **kwargs)
        if name in ("device", "_parse_to", "_has_compatible_shallow_copy_type", "__set__"):
            return function(*args, **kwargs)
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if torch.is_tensor(leaf) and not leaf.is_meta]
        if name in ("__getitem__", "__setitem__"):  # An index may lie on the CPU.
            indices = {id(leaf) for leaf in tree_leaves(args[1]) if torch.is_tensor(leaf) and device_of(leaf) == CPU}
            tensors = [tensor for tensor in tensors if id(tensor) not in indices]
        devices = list(dict.fromkeys(device_of(t) for t in tensors if t.dim() or device_of(t) != CPU))
        if len(devices) > 1 and name not in MAY_MIX:
            raise RuntimeError(f"{name} was given tensors on {devices}")
        device = devices[0] if devices else CPU
        if name in ("numpy", "__array__") and device != CPU:
            raise TypeError(f"NumPy cannot read a tensor on {device}")
        if name == "unique" and device.type == "mps" and kwargs.get("dim") is not None:
            raise NotImplementedError("MPS has no kernel for unique rows")
        if name == "linear":
            self.used.add(str(device))
        if kwargs.get("device") is not None and (device := _named(kwargs["device"])).type != "meta":
            kwargs["device"] = CPU
        result = function(*args, **kwargs)
        for leaf in tree_leaves(result):
            if torch.is_tensor(leaf) and device != CPU:
                _placed(leaf, device)
        return result
