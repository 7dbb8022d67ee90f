"""Accelerators for a machine that has none. All arithmetic is the CPU's, but each storage is booked to a device.

`with pretend.devices() as ledger:` lets "cuda:0", "cuda:1" and "mps" be named. What a real one would refuse is in
`ledger.faults`. The ledger also counts the waits for a device, and the bytes on each. It knows nothing of kernels.
"""

import sys
import weakref
from collections import Counter
from contextlib import ExitStack, contextmanager
from unittest import mock

import accelerate
import torch
import transformers
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from vestige.activations.loading.layout import find_layout

HOST = torch.device("cpu")
_MOVES = {"to", "cpu", "cuda", "type_as"}
# These take tensors from several devices, and give a result on the first one's.
_ACROSS = {"copy_", "__set__", "_has_compatible_shallow_copy_type", "view_as", "expand_as", "reshape_as"}
_WAITS = {"item", "tolist", "__bool__", "__int__", "__float__", "__index__", "nonzero", "unique", "equal", "bincount"}
_NOT_ON_MPS = {"segment_reduce", "linalg_eigh"}


def _numbered(device):
    device = torch.device("cuda", device) if isinstance(device, int) else torch.device(device)
    return device if device.type in ("cpu", "meta") else torch.device(device.type, device.index or 0)


def _tensors(values):
    if isinstance(values, torch.Tensor):
        return [values]
    if isinstance(values, dict):
        values = list(values.values())
    return [tensor for value in values for tensor in _tensors(value)] if isinstance(values, list | tuple) else []


def _caller():
    frame = sys._getframe()
    while frame.f_back and not frame.f_globals.get("__name__", "").startswith("vestige."):
        frame = frame.f_back
    return f"{frame.f_globals['__name__']}:{frame.f_lineno}"


class Ledger:
    def __init__(self):
        self.faults = Counter()
        self.waits = Counter()
        self.held = Counter()
        self.peak = Counter()
        self.current = HOST  # the device of the operation that is running
        self._homes = {}

    def home(self, tensor):
        with torch._C.DisableTorchFunction():
            if tensor.is_meta:
                return torch.device("meta")
            return self._homes.get(tensor.untyped_storage()._cdata, HOST)

    def book(self, values, device):
        """A storage stays where it was first booked."""
        for tensor in _tensors(values) if device.type not in ("cpu", "meta") else ():
            with torch._C.DisableTorchFunction():
                if device.type == "mps" and tensor.dtype == torch.float64:
                    self.refuse("float64 on MPS")
                storage = tensor.untyped_storage()
            if storage._cdata not in self._homes:
                self._homes[storage._cdata] = device
                self.held[device] += storage.nbytes()
                self.peak[device] = max(self.peak[device], self.held[device])
                weakref.finalize(storage, self._free, storage._cdata, storage.nbytes())
        return values

    def _free(self, key, size):
        self.held[self._homes.pop(key)] -= size

    def refuse(self, what):
        self.faults[f"{what} in {_caller()}"] += 1


class _Gradients(TorchDispatchMode):
    """Books what a backward pass makes, which no Python function sees."""

    def __init__(self, ledger):
        super().__init__()
        self.ledger = ledger

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        with torch._C.DisableTorchFunction():
            homes = [self.ledger.home(tensor) for tensor in _tensors((args, kwargs))]
            result = operation(*args, **kwargs or {})
        device = next((home for home in homes if home != HOST), HOST)
        return result if self.ledger.current != HOST else self.ledger.book(result, device)


class _Move(torch.autograd.Function):
    """A copy to another device, whose gradient goes back to the first."""

    @staticmethod
    def forward(context, tensor, ledger, source, target):
        context.back = ledger, source
        return _copy(tensor, ledger, target)

    @staticmethod
    def backward(context, gradient):
        return _copy(gradient, *context.back), None, None, None


def _copy(tensor, ledger, device):
    with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
        return ledger.book(tensor.clone(), device)


class _Rules(TorchFunctionMode):
    def __init__(self, ledger):
        super().__init__()
        self.ledger = ledger

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        ledger = self.ledger
        name = getattr(function, "__name__", "")
        if name == "__get__":
            asked = getattr(function.__self__, "__name__", "")
            return ledger.home(args[0]) if asked == "device" else function(*args)
        if function is torch.device or name == "_parse_to":
            return function(*args, **kwargs)
        if name in _MOVES:
            return self._moved(name, *args, **kwargs)
        if function is torch.Tensor.backward:
            return self._backward(*args)
        if name.startswith(("_foreach", "_fused", "_group")) or name == "grad":  # torch goes device by device
            result = function(*args, **kwargs)
            for made, given in (
                zip(_tensors(result), args[name == "grad"], strict=False) if name[:6] != "_group" else ()
            ):
                ledger.book(made, ledger.home(given))
            return result
        device = self._checked(name, args, kwargs)
        if kwargs.get("device") is not None and (device := _numbered(kwargs["device"])).type != "meta":
            kwargs["device"] = HOST
            if name in ("as_tensor", "asarray") and _tensors(args[:1]) and ledger.home(args[0]) != device:
                args = (args[0].clone(), *args[1:])
        if kwargs.get("generator") is not None and getattr(kwargs["generator"], "place", HOST).type != device.type:
            ledger.refuse(f"{name} on {device} with another device's generator")
        outer, ledger.current = ledger.current, device
        try:
            result = function(*args, **kwargs)
        finally:
            ledger.current = outer
        return ledger.book(result, device)

    def _checked(self, name, args, kwargs):
        """Where an operation runs."""
        ledger = self.ledger
        if name in ("__getitem__", "__setitem__"):
            return self._indexed(*args)
        given = args[:1] if name in _ACROSS or name == "__deepcopy__" else (args, kwargs)
        homes = {ledger.home(tensor) for tensor in _tensors(given) if tensor.ndim or ledger.home(tensor) != HOST}
        homes.discard(torch.device("meta"))
        if len(homes) > 1:
            ledger.refuse(f"{name} of tensors on {sorted(map(str, homes))}")
        device = next(iter(homes - {HOST}), HOST)
        if device != HOST and name in ("numpy", "__array__"):
            ledger.refuse(f"{name} of a tensor on {device}")
        if device.type == "mps" and name in _NOT_ON_MPS:
            ledger.refuse(f"{name} on MPS")
        if device != HOST and name in _WAITS:
            ledger.waits[_caller()] += 1
        return device

    def _indexed(self, tensor, index, value=None):
        ledger = self.ledger
        device = ledger.home(tensor)
        parts = index if isinstance(index, tuple) else (index,)
        arrays = [part for part in _tensors(parts) if part.ndim]
        if any(ledger.home(part) not in (HOST, device) for part in arrays):
            ledger.refuse(f"an index from another device into {device}")
        if any(part.dtype == torch.bool and ledger.home(part) != HOST for part in arrays):
            ledger.waits[_caller()] += 1
        scattered = arrays or any(isinstance(part, list) for part in parts)
        if scattered and isinstance(value, torch.Tensor) and value.ndim and ledger.home(value) != device:
            ledger.refuse(f"values from {ledger.home(value)} scattered into {device}")
        return device

    def _moved(self, name, tensor, *args, **kwargs):
        source = self.ledger.home(tensor)
        target, dtype = {"cpu": HOST, "cuda": _numbered(0)}.get(name, source), tensor.dtype
        for given in (*args, kwargs.get("device"), kwargs.get("dtype")):
            if isinstance(given, torch.Tensor):
                target, dtype = self.ledger.home(given), given.dtype
            elif isinstance(given, torch.dtype):
                dtype = given
            elif given is not None and not isinstance(given, bool):
                target = _numbered(given)
        if "meta" in (source.type, target.type):
            return tensor.to("meta", dtype)
        if target == source:
            return self.ledger.book(tensor.to(dtype, copy=kwargs.get("copy", False)), target)
        if target == HOST:
            self.ledger.waits[_caller()] += 1
        if dtype != tensor.dtype:
            tensor = tensor.to(dtype)
        return _Move.apply(tensor, self.ledger, source, target)

    def _backward(self, loss):
        """The rules stay in force, since a checkpointed block is run again."""
        seed = self.ledger.book(torch.ones_like(loss), self.ledger.home(loss))
        with self, _Gradients(self.ledger):
            torch.autograd.graph._engine_run_backward(
                (loss,), (seed,), False, False, (), allow_unreachable=True, accumulate_grad=True
            )


class _Generator(torch.Generator):
    def __new__(cls, device="cpu"):
        return super().__new__(cls)

    def __init__(self, device="cpu"):
        self.place = _numbered(device)


def _placed(module, device_map):
    """As accelerate would, with its own hooks. "auto" puts the later blocks, and all after them, on a second GPU."""
    if isinstance(device_map, dict) and list(device_map) == [""]:
        return module.to(device_map[""])
    if not isinstance(device_map, dict):
        layout = find_layout(module)
        late = {*layout.blocks[len(layout.blocks) // 2 :], layout.head}
        inner = {part for block in layout.blocks for part in block.modules()} - set(layout.blocks)
        device_map = {
            name: f"cuda:{int(part in late or name.endswith('norm'))}"
            for name, part in module.named_modules()
            if part in layout.blocks or not (part in inner or list(part.children()))
        }
    return accelerate.dispatch_model(module, device_map, skip_keys=module._skip_keys_device_placement)


@contextmanager
def devices(memory=80 * 10**9):
    ledger = Ledger()
    read = transformers.PreTrainedModel.from_pretrained.__func__

    def from_pretrained(kind, *args, device_map=None, **options):
        if options.get("use_kernels") is not False:
            ledger.refuse("a model that may fetch kernels from the hub")
        found = read(kind, *args, **options)
        if device_map is not None:
            _placed(found[0] if isinstance(found, tuple) else found, device_map)
        return found

    stand_ins = {
        "transformers.PreTrainedModel.from_pretrained": classmethod(from_pretrained),
        "torch.Generator": _Generator,
        "torch.cuda.mem_get_info": lambda device=0: (memory - ledger.held[_numbered(device)], memory),
        "torch.cuda.memory_reserved": lambda device=0: 0,
        "torch.cuda.memory_allocated": lambda device=0: 0,
        "torch.optim.adam._device_dtype_check_for_fused": lambda *_, **__: None,
        # A checkpoint compares devices, the first time from within an operation, where the CPU shows through.
        "torch.utils.checkpoint._allowed_determinism_checks_to_fns": {"default": lambda tensor: tensor.shape},
    }
    with ExitStack() as stack:
        for name, stand_in in stand_ins.items():
            stack.enter_context(mock.patch(name, stand_in))
        stack.enter_context(_Rules(ledger))
        yield ledger
