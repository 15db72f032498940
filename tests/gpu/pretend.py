"""A pretended GPU with real values, on which the CUDA branches run without one.

Tensors stay on the CPU. A storage is marked as on the card, so its views follow, and Python sees
them on `cuda:0`. Every operator is checked for mixed devices, and the card counts its memory, the
bytes that operators move, and the places where a host would wait for it.
"""

import contextlib
import traceback
import weakref
from unittest import mock

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

aten = torch.ops.aten
CUDA = torch.device("cuda", 0)
NAME = "pretended card"
TOTAL_BYTES = 80 * 2**30
# The host needs the value of these, or at least its size.
WAITING = {
    aten._local_scalar_dense,
    aten.nonzero,
    aten.masked_select,
    aten.equal,
    aten._unique2,
    aten.unique_consecutive,
}
# These take indices from the host too, and wait for a mask.
INDEXING = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}
# CUDA alone has these products of bf16 matrices with an fp32 result.
WIDENING = {aten.addmm.dtype_out: torch.addmm, aten.baddbmm.dtype_out: torch.baddbmm}


def storage_of(tensor):
    return torch._C.TensorBase.untyped_storage(tensor)


def on_card(tensor):
    return not tensor.is_meta and getattr(storage_of(tensor), "on_card", False)


def names_cuda(device):
    return isinstance(device, str | torch.device) and torch.device(device).type == "cuda"


def tensors_in(tree):
    return [x for x in tree_leaves(tree) if isinstance(x, torch.Tensor) and not x.is_meta]


class Card(TorchDispatchMode):
    """Sees every operator, and puts its results on the card if its inputs are there."""

    def __init__(self):
        super().__init__()
        self.limit, self.live, self.peak = TOTAL_BYTES, 0, 0
        # Where the host would have waited, each as "file:line cause".
        self.waits = []
        # While a call names a device: whether that is the card.
        self.destination = None

    def wait(self, cause):
        callers = (
            frame
            for frame in reversed(traceback.extract_stack())
            if "/trunkline/" in frame.filename or "/transformers/" in frame.filename
        )
        caller = next(callers, None)
        self.waits.append(f"{caller.filename}:{caller.lineno} {cause}" if caller else cause)

    def allocate(self, size):
        if size > 0 and self.live + size > self.limit:
            raise torch.OutOfMemoryError("CUDA out of memory.")
        self.live += size
        self.peak = max(self.peak, self.live)

    def take(self, tensor):
        if on_card(tensor):
            return
        storage = storage_of(tensor)
        self.allocate(storage.nbytes())
        # In a list, which outlives the storage and follows its resizing.
        storage.on_card, storage.charged = True, [storage.nbytes()]
        weakref.finalize(storage, lambda charged: self.allocate(-charged[0]), storage.charged)

    def _check(self, operator, arguments, given):
        kind = operator.overloadpacket
        on_host = [x for x in given if not on_card(x) and x.dim() and x.numel()]
        if on_host and not (kind in INDEXING and on_card(arguments[0])):
            raise RuntimeError(f"{operator}: expected all tensors on one device, found two")
        masked = kind in INDEXING and any(x.dtype == torch.bool for x in tensors_in(arguments[1]))
        if kind in WAITING or masked or on_host:
            self.wait(kind.__name__)

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if operator is aten.copy_.default:
            non_blocking = len(args) > 2 and args[2]
            if on_card(args[0]) != on_card(args[1]) and not non_blocking:
                self.wait("copy")
            return operator(*args, **kwargs)
        given = tensors_in((args, kwargs))
        uses_card = any(map(on_card, given))
        if uses_card:
            self._check(operator, args, given)
        if uses_card and operator in WIDENING:
            total, left, right, dtype = args
            return WIDENING[operator](total, left.to(dtype), right.to(dtype), **kwargs)
        result = operator(*args, **kwargs)
        if uses_card if self.destination is None else self.destination:
            for tensor in tensors_in(result):
                self.take(tensor)
        return result


class Moves(TorchFunctionMode):
    """Rewrites the calls that name a device, and tells the card where their results belong."""

    def __init__(self, card):
        super().__init__()
        self.card = card

    def _call(self, to_card, function, *args, **kwargs):
        before, self.card.destination = self.card.destination, to_card
        try:
            return function(*args, **kwargs)
        finally:
            self.card.destination = before

    def _move(self, tensor, device, dtype=None, non_blocking=False, copy=False):
        to_card = names_cuda(device)
        crosses = to_card != on_card(tensor)
        # A copy is queued only if its side on the host is pinned.
        if crosses and not (non_blocking and getattr(storage_of(tensor), "pinned", False)):
            self.card.wait(f"copy to {device}")
        options = {"dtype": dtype or tensor.dtype, "copy": copy or crosses}
        return self._call(to_card, torch._C.TensorBase.to, tensor, **options)

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs, name = dict(kwargs or {}), getattr(function, "__name__", "")
        kwargs.pop("pin_memory", None)
        if name == "pin_memory":
            pinned = args[0].clone()
            storage_of(pinned).pinned = True
            return pinned
        if name == "numpy" and on_card(args[0]):
            raise TypeError("can't convert cuda:0 device type tensor to numpy")
        if name == "tolist" and on_card(args[0]):
            self.card.wait(name)
        if name in ("cpu", "cuda"):
            return self._move(args[0], name)
        if name == "to" and not args[0].is_meta:
            options = {key: value for key, value in kwargs.items() if key != "copy"}
            device, dtype, non_blocking, _ = torch._C._nn._parse_to(*args[1:], **options)
            if len(args) > 1 and isinstance(args[1], torch.Tensor):
                device = args[1].device
            if device is not None and device.type != "meta":
                return self._move(args[0], device, dtype, non_blocking, kwargs.get("copy", False))
        if name == "to" or kwargs.get("device") is None:
            return function(*args, **kwargs)
        to_card = names_cuda(kwargs["device"])
        if to_card:
            kwargs["device"] = "cpu"
        if to_card and name in ("tensor", "as_tensor"):
            self.card.wait(name)
        return self._call(to_card, function, *args, **kwargs)


def _as_cpu(device):
    return "cpu" if names_cuda(device) else device


def _cuda_module(card):
    """What `torch.cuda` answers."""

    def set_fraction(fraction, *_):
        card.limit = fraction * TOTAL_BYTES

    def reset_peak(*_):
        card.peak = card.live

    return {
        "is_available": lambda: True,
        "device_count": lambda: 1,
        "current_device": lambda: 0,
        "set_device": lambda _: None,
        "empty_cache": lambda: None,
        "get_device_name": lambda *_: NAME,
        "power_draw": lambda *_: 1000,
        "is_current_stream_capturing": lambda: False,
        "default_generators": (torch.default_generator,),
        "synchronize": lambda *_: card.wait("synchronize"),
        "memory_allocated": lambda *_: card.live,
        "memory_reserved": lambda *_: card.live,
        "max_memory_allocated": lambda *_: card.peak,
        "max_memory_reserved": lambda *_: card.peak,
        "reset_peak_memory_stats": reset_peak,
        "mem_get_info": lambda *_: (TOTAL_BYTES - card.live, TOTAL_BYTES),
        "set_per_process_memory_fraction": set_fraction,
    }


def _patches(card, moves):
    """All that torch decides in C++, where it sees a CPU, or outside its operators."""
    run_backward, generator = torch.autograd._engine_run_backward, torch.Generator
    start_autocast, resize = torch.autocast.__init__, torch.UntypedStorage.resize_
    autocast_is_on, autocast_dtype = torch.is_autocast_enabled, torch.get_autocast_dtype

    def backward(*args, **kwargs):
        # Checkpointed layers run their Python again in here.
        with moves:
            return run_backward(*args, **kwargs)

    def autocast(self, device_type, *args, **kwargs):
        start_autocast(self, _as_cpu(device_type), *args, **kwargs)

    def resize_(storage, size):
        if getattr(storage, "on_card", False):
            card.allocate(size - storage.charged[0])
            storage.charged[0] = size
        return resize(storage, size)

    def device_of(tensor):
        return CUDA if on_card(tensor) else torch._C.TensorBase.device.__get__(tensor)

    def one_group(lists):
        return {(lists[0][0].device, None): (lists, [])}

    class Generator(generator):
        def __new__(cls, device="cpu"):
            return generator("cpu")

    return [
        mock.patch.multiple(torch.cuda, **_cuda_module(card)),
        mock.patch.multiple(
            torch.Tensor, create=True, is_cuda=property(on_card), device=property(device_of)
        ),
        mock.patch.multiple(
            torch,
            Generator=Generator,
            is_autocast_enabled=lambda device="cpu": autocast_is_on(_as_cpu(device)),
            get_autocast_dtype=lambda device: autocast_dtype(_as_cpu(device)),
        ),
        mock.patch.object(torch.autocast, "__init__", autocast),
        mock.patch.object(torch.UntypedStorage, "resize_", resize_, create=True),
        # A build for CUDA would take the pretence for a card, and ask its driver.
        mock.patch("torch.accelerator.current_accelerator", lambda check_available=False: None),
        mock.patch("torch.autograd._engine_run_backward", backward),
        mock.patch("torch.nn.utils.clip_grad._group_tensors_by_device_and_dtype", one_group),
        mock.patch("torch.nn.utils.clip_grad._has_foreach_support", lambda *_: True),
        mock.patch("torch.utils.checkpoint._infer_device_type", lambda *_: "cpu"),
    ]


@contextlib.contextmanager
def pretended_card():
    """Import every library first: some look for a GPU as they load."""
    card = Card()
    moves = Moves(card)
    with contextlib.ExitStack() as stack:
        for context in (*_patches(card, moves), card, moves):
            stack.enter_context(context)
        yield card
