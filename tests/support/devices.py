"""Simulate GPUs on a CPU, so that a tensor on the wrong device fails without a GPU.

Every tensor really is on the CPU and holds real numbers. The simulation labels some as being on a
GPU, reports that as their device, and refuses to mix devices wherever CUDA would.
"""

import torch
from accelerate.utils import send_to_device
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves
from torch.utils.weak import WeakIdKeyDictionary

CPU = torch.device("cpu")
GPUS = torch.device("cuda", 0), torch.device("cuda", 1)
READS_ON_THE_HOST = {"tolist", "item", "__bool__", "__int__", "__float__", "__index__"}


class SimulatedGpus(TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self._labels = WeakIdKeyDictionary()
        self.n_host_copies = 0
        self.largest_upcast = 0
        """The most elements of a half-precision GPU tensor that were copied to float32 at once."""

    def spread(self, model, blocks):
        """Put the later half of the blocks, and what follows them, on the second GPU."""
        second = [*blocks[len(blocks) // 2 :], model.model.norm, model.lm_head]
        for modules, device in ([model], GPUS[0]), (second, GPUS[1]):
            for module in modules:
                self._labelled([*module.parameters(), *module.buffers()], device)
        for module in second:
            module.register_forward_pre_hook(
                lambda _, args, kwargs: send_to_device((args, kwargs), GPUS[1]), with_kwargs=True
            )

    def _device(self, tensor):
        return self._labels.get(tensor, CPU)

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs, name = dict(kwargs or {}), func.__name__
        if name == "__get__" and func.__self__.__name__ in ("device", "is_cuda", "is_cpu"):
            device = self._device(args[0])
            facts = {"device": device, "is_cuda": device != CPU, "is_cpu": device == CPU}
            return facts[func.__self__.__name__]
        if name in ("to", "cpu"):
            return self._moved(args[0], *(args[1:] if name == "to" else [CPU]), **kwargs)
        device = self._common_device(name, args, kwargs)
        if name == "numpy" and device != CPU:
            raise TypeError("A GPU's tensor cannot be converted to numpy.")
        self.n_host_copies += name in READS_ON_THE_HOST and device != CPU
        if name == "float" and device != CPU and args[0].itemsize == 2:
            self.largest_upcast = max(self.largest_upcast, args[0].numel())
        if kwargs.get("device") is not None:
            device, kwargs["device"] = torch.device(kwargs["device"]), CPU
        if kwargs.pop("out_dtype", None):
            assert device != CPU, "Only CUDA has this product."
            args = [each.float() for each in args]
        return self._labelled(func(*args, **kwargs), device)

    def _common_device(self, name, args, kwargs):
        if name in ("__getitem__", "__setitem__"):
            # Indices may stay on the host.
            indices = [each for each in _tensors(args[1]) if self._device(each) != CPU]
            args = args[0], indices, args[2:]
        tensors = _tensors(args[:1] if name == "copy_" else (args, kwargs))
        devices = {self._device(t) for t in tensors if t.ndim or self._device(t) != CPU}
        if len(devices) > 1:
            raise RuntimeError(f"{name} got tensors on {sorted(map(str, devices))}.")
        return devices.pop() if devices else CPU

    def _moved(self, tensor, *targets, device=None, dtype=None, **_):
        for target in targets:
            if isinstance(target, Tensor):
                device, dtype = self._device(target), target.dtype
            elif isinstance(target, torch.dtype):
                dtype = target
            else:
                device = target
        source = self._device(tensor)
        device = source if device is None else torch.device(device)
        self.n_host_copies += source != CPU and device == CPU
        return self._labelled(tensor.to(dtype or tensor.dtype, copy=device != source), device)

    def _labelled(self, result, device):
        for tensor in _tensors(result) if device != CPU else ():
            self._labels[tensor] = device
        return result


def _tensors(nested):
    return [leaf for leaf in tree_leaves(nested) if isinstance(leaf, Tensor)]
