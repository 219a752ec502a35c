"""A pretend CUDA or Apple GPU, so that the code for them runs on any machine.

Every tensor really lives on the CPU. The memory of those that were put on the device carries a
mark, which results inherit, and such a tensor reports that device. What a real one refuses is then
refused: tensors or generators from two devices in one operation, `.numpy()` on the device, and
float64 on Apple's. It knows nothing of a real GPU's kernels, rounding, memory or speed.
"""

from contextlib import ExitStack, contextmanager
from types import SimpleNamespace
from unittest.mock import patch

import torch
import torch._dynamo  # On import it would ask the pretend GPU about its driver.
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

_WIDE = (torch.float64, torch.complex128)
_MOVES = (Tensor.to, Tensor.cpu, Tensor.cuda, Tensor.type_as)
_BACKWARD = (Tensor.backward, torch.autograd.backward, torch.autograd.grad)
_ACROSS_DEVICES = ("copy_", "_foreach_copy_", "resize_as_", "is_same_size")
_INDEXING = ("index", "index_put", "index_put_", "_index_put_impl_")
_WITHOUT_SCALARS = ("cat", "stack", "equal")  # Others take a lone number from the CPU.
_CPU_GENERATOR = torch.Generator


class WrongDeviceError(RuntimeError):
    """A real GPU would have raised here."""


def on_gpu(tensor):
    with torch._C.DisableTorchFunction():
        return tensor.layout == torch.strided and hasattr(tensor.untyped_storage(), "pretend")


def _tensors(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]


def _is_gpu(device):
    return isinstance(device, int) or torch.device(device).type in ("cuda", "mps")


class Gpu:
    """`touched` has the index of each card that got a tensor. `faults` keeps every refusal, since
    the code under test might catch the error."""

    def __init__(self, kind):
        self.kind, self.current = kind, 0
        self.touched, self.faults = set(), []
        self.checking = True  # Not in a backward pass, whose devices follow the forward one's.
        self.at_work = False  # Whether the running function was given a tensor on the GPU.

    @property
    def device(self):
        return torch.device(self.kind, self.current)

    def refuse(self, reason):
        self.faults.append(error := WrongDeviceError(reason))
        raise error

    def hold(self, tensor):
        with torch._C.DisableTorchFunction():
            if self.kind == "mps" and tensor.dtype in _WIDE:
                self.refuse("Apple's GPUs have no float64.")
            if tensor.layout == torch.strided:
                tensor.untyped_storage().pretend = True
        self.touched.add(self.current)
        return tensor

    def transfer(self, tensor, to_gpu):
        with torch._C._DisableTorchDispatch():
            copy = tensor.detach().clone()
        return self.hold(copy) if to_gpu else copy


class _Transfer(torch.autograd.Function):
    @staticmethod
    def forward(ctx, tensor, gpu, to_gpu):
        ctx.gpu, ctx.to_gpu = gpu, to_gpu
        return gpu.transfer(tensor, to_gpu)

    @staticmethod
    def backward(ctx, grad):
        return ctx.gpu.transfer(grad, not ctx.to_gpu), None, None


class _Functions(TorchFunctionMode):
    """Answers where a tensor is, and turns each request for the GPU into one for the CPU."""

    def __init__(self, gpu):
        super().__init__()
        self.gpu = gpu

    def __torch_function__(self, func, types, args=(), kwargs=None):
        gpu, kwargs, name = self.gpu, dict(kwargs or {}), getattr(func, "__name__", "")
        if name == "__get__":
            return self._attribute(func, *args)
        if func in (torch.device, torch._C._nn._parse_to):
            return func(*args, **kwargs)
        if func in _MOVES:
            return self._move(func, args[0], args[1:], kwargs)
        if name in ("numpy", "__array__") and on_gpu(args[0]):
            gpu.refuse("NumPy cannot read a tensor on the GPU.")
        device, generator = kwargs.get("device"), kwargs.get("generator")
        if device is not None and args and name in ("as_tensor", "asarray", "tensor"):
            made = func(*args, **kwargs | {"device": "cpu"})
            return self._move(Tensor.to, made, [device], {})
        at_work = any(map(on_gpu, _tensors((args, kwargs)))) if device is None else _is_gpu(device)
        if generator is not None and _is_gpu(generator.device) != at_work:
            gpu.refuse(f"{name} got a generator of the other device.")
        if device is not None and at_work:
            kwargs["device"] = "cpu"
        before = gpu.at_work, gpu.checking
        gpu.at_work, gpu.checking = at_work, gpu.checking and func not in _BACKWARD
        try:
            result = func(*args, **kwargs)
        finally:
            gpu.at_work, gpu.checking = before
        if at_work and name in ("new_tensor", "__deepcopy__"):  # These fill memory by no operator.
            return gpu.hold(result)
        if isinstance(result, Tensor) and device is not None:
            return self._placed(result, at_work)
        return result

    def _attribute(self, getter, tensor, *rest):
        name = getattr(getter.__self__, "__name__", "")
        if name not in ("device", "is_cpu", "is_cuda", "is_mps") or not on_gpu(tensor):
            return getter(tensor, *rest)
        return self.gpu.device if name == "device" else name == f"is_{self.gpu.kind}"

    def _move(self, func, tensor, args, kwargs):
        if func in (Tensor.cpu, Tensor.cuda):
            return self._placed(tensor, func is Tensor.cuda)
        copy = kwargs.pop("copy", False)
        if others := _tensors((args, kwargs)):
            to_gpu, dtype = on_gpu(others[0]), others[0].dtype
        else:
            device, dtype, *_ = torch._C._nn._parse_to(*args, **kwargs)
            if device is not None and device.type == "meta":
                return tensor.to(device, dtype)
            to_gpu = on_gpu(tensor) if device is None else _is_gpu(device)
        if to_gpu:  # The type changes on the CPU's side, as in a real transfer.
            return self._placed(tensor.to(dtype=dtype, copy=copy), True)
        return self._placed(tensor, False).to(dtype=dtype, copy=copy)

    def _placed(self, tensor, to_gpu):
        return tensor if on_gpu(tensor) == to_gpu else _Transfer.apply(tensor, self.gpu, to_gpu)


class _Operators(TorchDispatchMode):
    """Checks each operator's arguments, and leaves its results on their device."""

    def __init__(self, gpu):
        super().__init__()
        self.gpu = gpu

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        gpu, name = self.gpu, operator.overloadpacket.__name__
        with torch._C.DisableTorchFunction():
            given = _tensors((args, kwargs))
            places = [on_gpu(tensor) for tensor in given]
            if gpu.checking and any(places) and not _may_meet(name, args, given, places):
                gpu.refuse(f"{name} got tensors on both the CPU and the GPU.")
            result = operator(*args, **kwargs or {})
            if any(places) if given else gpu.at_work:
                for made in _tensors(result):
                    if not any(made is tensor for tensor in given):
                        gpu.hold(made)
        return result


def _may_meet(name, args, given, places):
    """Whether an operator takes these tensors, of which some are on the GPU."""
    if all(places) or name in _ACROSS_DEVICES:
        return True
    if name in _INDEXING:  # Indices may come from the CPU, but values may not.
        return places[0] and (name == "index" or on_gpu(args[2]) or args[2].ndim == 0)
    if name in _WITHOUT_SCALARS or (name.endswith("_") and not places[0]):
        return False
    return all(place or tensor.ndim == 0 for place, tensor in zip(places, given, strict=True))


class _AnyGenerator(type(_CPU_GENERATOR)):
    def __instancecheck__(cls, instance):
        return isinstance(instance, _CPU_GENERATOR)


class _Generator(_CPU_GENERATOR, metaclass=_AnyGenerator):
    """A CPU generator that reports the device it was made for."""

    device = None

    def __new__(cls, device="cpu"):
        return super().__new__(cls)

    def __init__(self, device="cpu"):
        self.device = torch.device(device)


def _stand_ins(gpu, count):
    """What PyTorch would ask the driver, by the name that it has in `torch`."""
    is_cuda, autocast = gpu.kind == "cuda", torch.autocast.__init__
    enabled, dtype = torch.is_autocast_enabled, torch.get_autocast_dtype
    return {
        "Generator": _Generator,
        "accelerator.synchronize": lambda *_: None,
        "backends.mps.is_available": lambda: not is_cuda,
        "cuda.is_available": lambda: is_cuda,
        "cuda.device_count": lambda: count * is_cuda,
        "cuda.set_device": lambda index: setattr(gpu, "current", index),
        "cuda.is_current_stream_capturing": lambda: False,
        "cuda.get_device_name": lambda *_: "A pretend GPU",
        "cuda.get_device_capability": lambda *_: (9, 0),
        "cuda.get_device_properties": lambda *_: SimpleNamespace(total_memory=80e9),
        # Its global random stream and its autocast are the CPU's.
        f"{gpu.kind}.get_rng_state": lambda *_: torch.get_rng_state(),
        f"{gpu.kind}.set_rng_state": lambda state, *_: torch.set_rng_state(state),
        "autocast.__init__": lambda self, device_type, *a, **k: autocast(self, "cpu", *a, **k),
        "is_autocast_enabled": lambda *_: enabled("cpu"),
        "get_autocast_dtype": lambda _: dtype("cpu"),
    }


@contextmanager
def pretend_gpu(kind, count=1):
    """Inside, PyTorch has `count` GPUs of `kind`, which is "cuda" or "mps"."""
    gpu = Gpu(kind)
    with ExitStack() as stack:
        for name, stand_in in _stand_ins(gpu, count).items():
            stack.enter_context(patch(f"torch.{name}", stand_in))
        stack.enter_context(_Functions(gpu))
        stack.enter_context(_Operators(gpu))
        yield gpu
    if gpu.faults:
        raise gpu.faults[0]
