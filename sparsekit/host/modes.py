"""Tell when torch is watching operations, and step outside its sight."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any, TypeVar, cast

import torch
from torch.autograd import forward_ad

from . import torch_private

Function = TypeVar("Function", bound=Callable[..., Any])


def is_watched() -> bool:
    """Whether torch is tracing or transforming operations, and so would miss a kernel's work."""
    return (
        torch_private.are_transforms_active()
        or torch_private.count_dispatch_modes() > 0
        or torch_private.is_jit_tracing()
    )


def may_trace_operators() -> bool:
    """Whether a graph that is being compiled may hold our operators.

    They have no rules for transforms or forward-mode AD, and an exported graph holds only torch's.
    """
    return not (
        torch_private.are_transforms_active()
        or torch_private.is_forward_ad_active()
        or torch_private.is_exporting()
    )


def is_recorded(*operands: Any) -> bool:
    """Whether autograd would record an operation on these. Any may be None."""
    if not torch.is_grad_enabled():
        return False
    with torch_private.without_subclass_functions():
        for operand in operands:  # noqa: SIM110 - a small layer would notice a generator
            if getattr(operand, "requires_grad", False):
                return True
        return False


def needs_torchs_rules(*tensors: Any) -> bool:
    """Whether a transform, a tracer or forward-mode AD needs a product in torch's own operations.

    The answer does not depend on dispatch modes, or on a forward-AD level that has no tangent here.
    """
    if torch_private.are_transforms_active() or torch_private.is_jit_tracing():
        return True
    return torch_private.is_forward_ad_active() and any(
        each is not None and forward_ad.unpack_dual(each).tangent is not None for each in tensors
    )


@contextlib.contextmanager
def unwatched() -> Iterator[None]:
    """Turn off autograd, autocast, inference mode, tracing, transforms and dispatch modes.

    Packing and unpacking need real, ordinary tensors, whatever mode the caller is in. Subclasses
    are still dispatched to, since 2:4 tensors need that. A transform that starts inside works.
    """
    trace = torch_private.jit_trace()
    has_modes = torch_private.count_dispatch_modes() > 0
    has_transforms = torch_private.are_transforms_active()
    try:
        if trace is not None:
            torch_private.set_jit_trace(None)
        with (
            torch.inference_mode(False),
            torch.no_grad(),
            torch_private.without_autocast(),
            torch_private.without_transforms() if has_transforms else contextlib.nullcontext(),
            torch_private.without_dispatch_modes() if has_modes else contextlib.nullcontext(),
        ):
            yield
    finally:
        if trace is not None:
            torch_private.set_jit_trace(trace)


def uncompiled(function: Function) -> Function:
    """Keep torch.compile out of a function, and out of all that it calls.

    torch's own decorator imports the compiler, which takes over a second. That is left until
    something else has imported it.
    """
    disabled = torch_private.without_compiler(function)

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        return (disabled if torch_private.is_compiler_imported() else function)(*args, **kwargs)

    return cast(Function, call)
