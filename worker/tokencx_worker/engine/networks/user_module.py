"""A user's own module, run as it is, behind the interface that the engine expects of a network.

Nothing is copied, and nothing stays changed. For the length of one pass the module is in
evaluation mode. All other adjustments act only in the calling thread.
"""

import copy
from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.hooks import RemovableHandle

from tokencx_worker.engine.networks.hooks import exclusive_pass
from tokencx_worker.engine.networks.outputs import (
    ACTIVATIONS,
    Activated,
    Ending,
    find_ending,
    logits_in,
    target_values,
)

LUMA = 0.299, 0.587, 0.114  # the weights with which Pillow makes a photo grey


class ModuleFailed(RuntimeError):
    """The user's `forward` raised. The exception that it raised is the cause."""


@dataclass(frozen=True)
class CallPlan:
    """How a module is called and its output read. It holds no reference to the module.

    Attributes:
        channels: Of the module's input: 1 or 3.
        classes: The number of logits to look for among several outputs. 0 asks for features.
        raw: The outputs are values, so a final sigmoid or softmax is not undone.
        through_detach: Let gradients pass `detach()`, as after a frozen backbone.
        ending: The activation that `forward` ends with. None until the first pass has shown it.
        sides: For one logit z, the two signs that make the logits of two classes from it.
    """

    channels: int = 3
    classes: int | None = None
    raw: bool = False
    through_detach: bool = False
    ending: Ending | None = None
    sides: tuple[int, int] | None = None


class UserModule(nn.Module):
    """Maps normalized RGB images to float32 logits, [images, classes], with the user's module.

    Args:
        module: The user's module.
        plan: How to call it.
        output: Picks the logits from what the module returns.
        target: Maps one image's output to a scalar, which then is the only "logit".
    """

    def __init__(
        self,
        module: nn.Module,
        plan: CallPlan,
        output: Callable[[Any], Tensor] | None = None,
        target: Callable[[Any], Tensor] | None = None,
    ) -> None:
        super().__init__()
        self.module, self.plan = module, plan
        self.owns_module = False  # a private copy's parameters may take gradients
        self._functions = output, target  # in a tuple, since either may be a module
        self._parts = [*module.modules()]
        weights = (each for each in module.parameters() if each.is_floating_point())
        self._dtype = next((each.dtype for each in weights), torch.float32)
        # timm's "has_sinks" is tokencx's own argument, so the class names must show it.
        names = {type(part).__name__ for part in self._parts}
        names.add(str(getattr(module, "pretrained_cfg", {}).get("architecture")).title())
        self.has_sinks = any("Siglip" in name or name.startswith("CLIP") for name in names)

    def forward(self, images: Tensor) -> Tensor:
        (pick, target), plan = self._functions, self.plan
        inputs = _grey(images) if plan.channels == 1 else images
        # A copy, since the module's first step may work in place.
        inputs = inputs.to(self._dtype, memory_format=torch.contiguous_format, copy=True)
        mode = _Adjustments(plan, detaches_parameters=not self.owns_module)
        with _evaluating(self._parts):
            with mode:
                output = self._call(inputs)
            with torch._C.DisableTorchFunction():  # no backward rule applies to what follows
                output = pick(output) if pick else output
                if target:
                    values = target_values(target, output, len(images))
                else:
                    values = logits_in(output, len(images), plan.classes)
                if plan.ending is None:
                    self.plan = plan = replace(plan, ending=find_ending(values, mode.activated))
                if plan.ending and not plan.raw:
                    values = plan.ending.undo(values, mode.activated)
                values = values.float()
                return values * values.new_tensor(plan.sides) if plan.sides else values

    def forward_features(self, images: Tensor) -> Tensor:
        """With `forward_head`, this lets the gradient methods run where there is no feature map."""
        return images

    def forward_head(self, images: Tensor) -> Tensor:
        logits: Tensor = self(images)
        return logits

    def __deepcopy__(self, memo: dict[int, Any]) -> "UserModule":
        own = UserModule(copy_of(self.module).requires_grad_(False), self.plan, *self._functions)
        own.owns_module = True
        return own

    def _call(self, inputs: Tensor) -> Any:
        try:
            return self.module(inputs)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            if type(error).__module__.startswith("tokencx"):  # raised by a hook of ours
                raise
            raise ModuleFailed(
                f"fails on an input of the shape {tuple(inputs.shape)} "
                f"({type(error).__name__}: {' '.join(str(error).split())[:200]})"
            ) from error


def unwrapped(module: nn.Module) -> nn.Module:
    """Return the module inside `torch.compile`, `DataParallel` or `DistributedDataParallel`."""
    if isinstance(module, nn.DataParallel | nn.parallel.DistributedDataParallel):
        return unwrapped(module.module)
    return (
        unwrapped(module.get_submodule("_orig_mod")) if "_orig_mod" in module._modules else module
    )


def copy_of(module: nn.Module) -> nn.Module:
    """Return a deep copy. Tensors that the module kept from a pass lose their autograd graph."""
    with exclusive_pass(), _CopyingDetached():
        return copy.deepcopy(module)


class _CopyingDetached(TorchFunctionMode):
    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func is Tensor.__deepcopy__ and not args[0].is_leaf:
            return args[0].detach().clone()
        return func(*args, **kwargs or {})


class _Adjustments(TorchFunctionMode):
    """Makes a module behave as a frozen one that passes gradients, in one thread.

    Its parameters count as constants, a `no_grad` block inside `forward` is ignored, and a final
    softmax or sigmoid is recorded and kept from the backward rules, which would hold it constant.
    """

    def __init__(self, plan: CallPlan, *, detaches_parameters: bool) -> None:
        super().__init__()
        self._plan, self._needs_graph = plan, torch.is_grad_enabled()
        self._detaches = detaches_parameters and self._needs_graph
        self.activated: list[Activated] = []

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if name == "_set_grad_enabled" and self._needs_graph:
            return None
        if name in ("register_hook", "retain_grad") and not args[0].requires_grad:
            return RemovableHandle(OrderedDict())
        if name == "detach" and self._plan.through_detach:
            return args[0]
        if name == "max_pool2d" and args and _pools_slowly(args[0]):
            images = args[0].contiguous(memory_format=torch.channels_last)
            return func(images, *args[1:], **kwargs).contiguous()
        if self._detaches and name != "__set__":
            with torch._C.DisableTorchFunction():
                args = _constant(args)
                kwargs = kwargs and dict(zip(kwargs, _constant([*kwargs.values()]), strict=True))
        if name in ACTIVATIONS and args:
            ending = self._plan.ending
            if ending is None or (name, args[0].shape[1:]) in ending.calls:
                with torch._C.DisableTorchFunction(), _SAVING:
                    self.activated.append(Activated(name, args[0], func(*args, **kwargs)))
                return self.activated[-1].output
        # Entered for each call, so that it outranks gradient checkpointing, which would run the
        # layers again during the backward pass, in training mode.
        with _SAVING:
            return func(*args, **kwargs)


def _pools_slowly(images: Tensor) -> bool:
    """On a CPU, max pooling gives the same values five times as fast with the channels last."""
    return images.is_cpu and images.ndim == 4 and images.is_contiguous()


def _constant(values: Sequence[Any]) -> list[Any]:
    """Detach each parameter, also inside a list such as `torch.cat` takes."""
    found = list(values)
    for at, value in enumerate(found):
        if (kind := type(value)) is nn.Parameter:
            found[at] = value.detach()
        elif kind in (tuple, list) and value and isinstance(value[0], Tensor):
            found[at] = kind(_constant(value))
    return found


@contextmanager
def _evaluating(parts: list[nn.Module]) -> Iterator[None]:
    """Set the flags directly, since an overridden `train()` may change more than the mode."""
    with exclusive_pass(), ExitStack() as stack:
        if any(getattr(p, "_compiled_call_impl", None) or "_orig_mod" in p._modules for p in parts):
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        training = [part for part in parts if part.training]
        for part in training:
            part.training = False
        try:
            yield
        finally:
            for part in training:
                part.training = True


def _pack(saved: Tensor) -> Tensor:
    """Copy each saved activation, so that a `forward` that overwrites one still has a gradient."""
    with torch._C.DisableTorchFunction():
        return saved.detach().clone() if saved.requires_grad else saved


def _unpack(saved: Tensor) -> Tensor:
    return saved


_SAVING = torch.autograd.graph.saved_tensors_hooks(_pack, _unpack)


def _grey(images: Tensor) -> Tensor:
    """Written as differences, so that three equal channels give exactly that channel."""
    red, green, blue = images.split(1, dim=1)
    grey: Tensor = red + LUMA[1] * (green - red) + LUMA[2] * (blue - red)
    return grey
