"""A pretended card, so that the CUDA path runs where there is none.

Tensors stay on the host, and those that were sent to "cuda" carry a tag on their storage. They say
that they are on cuda:0, and torch's rules for devices are enforced on them: no operation mixes
devices, and numpy reads none. A graph records operations and replays them on the same memory, and
recording fails on whatever would make the host wait. An index out of bounds ruins the card for
good, as a device-side assert does. Nothing here shows that a real card's kernels work.
"""

import threading
from contextlib import ExitStack, contextmanager, nullcontext
from unittest import mock

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves

from tokencx_worker.engine.networks.vit import SplitViT
from tokencx_worker.engine.solvers import nnls_triton
from tokencx_worker.engine.tuned import cuda

CARD, HOST = torch.device("cuda", 0), torch.device("cpu")
ASSERT = "CUDA error: device-side assert triggered"
# These take tensors of either side, or only look at them.
_ANY_SIDE = {"copy_", "_has_compatible_shallow_copy_type", "__set__", "view_as", "expand_as"}
_WAITING = {"_local_scalar_dense", "nonzero", "equal", "masked_select"}


class MixedDevices(AssertionError):
    pass


def _tensors(values):
    return [value for value in tree_leaves(values) if isinstance(value, Tensor)]


def _on_card(tensor):
    with torch._C.DisableTorchFunction():
        return not tensor.is_mkldnn and hasattr(tensor.untyped_storage(), "on_card")


def _tag(values):
    for tensor in _tensors(values):
        tensor.untyped_storage().on_card = True
    return values


class Card:
    """What a test can see and set."""

    def __init__(self, capability):
        self.capability = capability
        self.faults = []  # every mix of devices, even one that the code under test caught
        self.is_ruined = False
        self.stream = _Stream()
        self.recordings = []  # the stream and the pool of each graph
        self.replays = 0
        self.recording = None  # the graph that is being recorded
        self.kernels = set()  # one entry for each time that Triton would compile
        self.shapes = set()  # of attention's inputs

    def fail(self, message):
        self.faults.append(message)
        raise MixedDevices(message)


class _Devices(TorchFunctionMode):
    def __init__(self, card):
        super().__init__()
        self.card = card

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs, name = dict(kwargs or {}), func.__name__
        if name == "__get__":
            return self._attribute(func, args[0])
        if name in ("to", "cpu", "cuda"):
            return self._move(name, args[0], args[1:], kwargs)
        if name == "pin_memory":
            return args[0].clone()
        if name in ("device", "_parse_to") or name in _ANY_SIDE:
            return func(*args, **kwargs)
        if name == "__setitem__" and not _tensors(args[1]):  # a plain slice is filled by `copy_`
            return func(*args, **kwargs)
        tensors = _tensors((args, kwargs))
        on_card = any(map(_on_card, tensors))
        if on_card:
            self._check(name, args, tensors)
        if kwargs.get("device") is not None:
            on_card = torch.device(kwargs["device"]).type == "cuda"
            if on_card:
                kwargs["device"] = HOST
                if name == "as_tensor":
                    func = torch.tensor
        if not on_card:
            return func(*args, **kwargs)
        if kwargs.get("generator") is not None:
            self.card.fail(f"{name} draws on the card with the host's generator")
        if name == "scaled_dot_product_attention":
            self.card.shapes.add((args[0].dtype, *args[0].shape))
        return _tag(self._run(func, args, kwargs))

    def _check(self, name, args, tensors):
        if name in ("numpy", "__array__"):
            self.card.fail("numpy reads a tensor on the card")
        if name in ("__getitem__", "__setitem__") and _on_card(args[0]):
            tensors = _tensors(args[2:])  # the host may hold the index
        if any(tensor.ndim and not _on_card(tensor) for tensor in tensors):
            self.card.fail(f"{name} mixes the card and the host")

    def _run(self, func, args, kwargs):
        if not self.card.is_ruined:
            try:
                return func(*args, **kwargs)
            except (IndexError, RuntimeError) as error:
                if "out of bounds" not in str(error) or len(_tensors((args, kwargs))) < 2:
                    raise
                self.card.is_ruined = True
        raise torch.AcceleratorError(ASSERT)

    def _attribute(self, func, tensor):
        answers = {"device": CARD, "is_cuda": True, "is_cpu": False}
        name = getattr(func.__self__, "__name__", None)
        if not _on_card(tensor):
            return func(tensor)
        return answers[name] if name in answers else _tag(func(tensor))

    def _move(self, name, tensor, args, kwargs):
        if name != "to":
            args, kwargs = (name,), {}
        like = args[0] if args and isinstance(args[0], Tensor) else None
        copy = kwargs.pop("copy", False)
        device, dtype, _, layout = torch._C._nn._parse_to(*args, **kwargs)
        if like is not None and _on_card(like):
            device = CARD
        if device is not None and device.type == "meta":
            return tensor.to(*args, **kwargs)
        was = _on_card(tensor)
        will_be = was if device is None else device.type == "cuda"
        if self.card.recording and was != will_be:
            self.card.fail("a graph records a copy between the card and the host")
        options = {"copy": copy or was != will_be, "memory_format": layout or torch.preserve_format}
        if not (was or will_be):
            return tensor.to(dtype or tensor.dtype, **options)
        moved = self._run(Tensor.to, (tensor, dtype or tensor.dtype), options)
        return _tag(moved) if will_be else moved


class _Stream:
    def __init__(self, device=None):
        pass

    def wait_stream(self, other):
        pass

    def synchronize(self):
        pass


class _Graph(TorchDispatchMode):
    def __init__(self, card):
        super().__init__()
        self.card, self.steps = card, []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.overloadpacket.__name__ in _WAITING:
            self.card.fail(f"a graph records {func}, for which the host waits")
        made = func(*args, **(kwargs or {}))
        self.steps.append((func, args, kwargs or {}, made))
        return made

    def replay(self):
        if self.card.is_ruined:
            raise torch.AcceleratorError(ASSERT)
        self.card.replays += 1
        with torch._C.DisableTorchFunction(), torch.no_grad():
            for func, args, kwargs, made in self.steps:
                if func.is_view or torch.Tag.inplace_view in func.tags:
                    continue
                for kept, new in zip(_tensors(made), _tensors(func(*args, **kwargs)), strict=True):
                    if kept.data_ptr() != new.data_ptr():
                        kept.copy_(new)


class _Kernel:
    """Triton's interpreter, on tensors that must all be on the card."""

    def __init__(self, card, kernel):
        self.card, self.kernel = card, kernel

    def __getitem__(self, grid):
        def launch(*tensors, **sizes):
            if not all(map(_on_card, tensors)):
                self.card.fail("a kernel reads the host's memory")
            self.card.kernels.add(tuple(size for name, size in sizes.items() if name != "RANK"))
            with torch._C.DisableTorchFunction(), _disable_current_modes():
                self.kernel[grid](*tensors, **sizes)

        return launch


@contextmanager
def pretend_cuda(capability=(9, 0)):
    """Holds in this thread and in new ones. On leaving, it raises if devices were mixed."""
    card, run_thread = Card(capability), threading.Thread.run

    def run_in_mode(thread):
        with _Devices(card):
            run_thread(thread)

    @contextmanager
    def use_stream(stream):
        before, card.stream = card.stream, stream
        try:
            yield
        finally:
            card.stream = before

    @contextmanager
    def record(graph, pool, stream, capture_error_mode):
        assert capture_error_mode == "thread_local"  # or other threads could not allocate
        card.recordings.append((stream, pool))
        before, card.stream, card.recording = card.stream, stream, graph
        try:
            with graph:
                yield
        finally:
            card.recording = None
        card.stream = before  # as in torch, not after a failure

    stand_ins = {
        "init": lambda: None,
        "device_count": lambda: 1,
        "get_device_name": lambda device=None: "pretended card",
        "get_device_capability": lambda device=None: card.capability,
        "device": lambda device: nullcontext(),
        "Stream": _Stream,
        "stream": use_stream,
        "current_stream": lambda device=None: card.stream,
        "synchronize": lambda device=None: None,
        "graph_pool_handle": object,
        "CUDAGraph": lambda: _Graph(card),
        "graph": record,
    }
    with ExitStack() as stack:
        stack.enter_context(mock.patch.multiple(torch.cuda, **stand_ins))
        stack.enter_context(mock.patch.object(threading.Thread, "run", run_in_mode))
        kernel = _Kernel(card, nnls_triton.nnls_kernel)
        stack.enter_context(mock.patch.object(nnls_triton, "nnls_kernel", kernel))
        stack.enter_context(mock.patch.object(Tensor, "record_stream", lambda *_: None))
        stack.callback(cuda._card.cache_clear)
        stack.enter_context(_Devices(card))
        yield card
    if card.faults:
        raise MixedDevices(card.faults[0])


def ruin_the_card(monkeypatch):
    """From now on, a pass indexes out of bounds."""

    def out_of_bounds(self, pixels):
        return pixels.flatten().gather(0, torch.tensor([10**9], device=pixels.device))

    monkeypatch.setattr(SplitViT, "normalise", out_of_bounds)
