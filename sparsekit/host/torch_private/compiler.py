"""The private names of Dynamo's and Inductor's that `freeze(compile=True)` uses.

Importing this module takes seconds. If it fails, the model runs frozen and is not compiled.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch._dynamo
import torch.fx.experimental._config as shapes_config
from torch._inductor import cpp_builder, exc, ir, lowering, select_algorithm
from torch._inductor.custom_graph_pass import CustomGraphPass as CustomGraphPass

lowerings = lowering.lowerings
_SETTINGS = [  # `config.patch` would make a class at each call
    torch._dynamo.config._make_closure_patcher(specialize_float=True, suppress_errors=True),
    shapes_config._make_closure_patcher(use_duck_shape=False),  # type: ignore[attr-defined]
]


def has_cpp_compiler() -> bool:
    try:
        cpp_builder.get_cpp_compiler()
    except (exc.InvalidCxxCompiler, RuntimeError):
        return False
    return True


@contextlib.contextmanager
def tracing_settings() -> Iterator[None]:
    """Take floats for constants, and sizes that happen to be equal for independent.

    Whatever cannot be compiled then runs eagerly, so bad operands raise torch's usual errors.
    """
    reverts = [change() for change in _SETTINGS]
    try:
        yield
    finally:
        for revert in reverts:
            revert()


def lower_with(operator: Any) -> Callable[..., Any]:
    """A decorator for the function that says what Inductor makes of an operator."""
    return lowering.register_lowering(operator, type_promotion_kind=None)


def fallback_for(operator: Any) -> Callable[..., Any]:
    """The lowering that calls an operator through torch's dispatcher."""
    return lowering.fallback_handler(operator, add_to_fallback_set=False)


def in_memory(operand: Any, is_contiguous: bool = False) -> Any:
    """A lowering's operand, as a buffer or a view of one."""
    operand = ir.ExternKernel.realize_input(operand)
    return ir.ExternKernel.require_contiguous(operand) if is_contiguous else operand


def is_pending(operand: Any) -> bool:
    """Whether a lowering's operand is still a formula, and has no buffer."""
    return isinstance(getattr(operand.data, "data", None), ir.Pointwise)


def as_images(operand: Any, is_channels_last: bool) -> Any:
    """A lowering's operand, in a buffer that has this memory format."""
    if is_channels_last:
        return ir.ExternKernel.require_channels_last(operand)
    return in_memory(operand, is_contiguous=True)


def direct_call(function: Callable[..., Any]) -> Callable[..., Any]:
    """Let compiled code call `function(*operands, *constants, out=buffer)`, with no dispatcher.

    The result emits such a call from a lowering. Inductor plans the buffer, and reuses it. If the
    result's strides are given, the function gets no `out`, and must return a new tensor.
    """
    name = f"sparsekit{function.__name__}"
    setattr(select_algorithm.extern_kernels, name, function)

    def emit(operands: Sequence[Any], constants: Any, size: Any, strides: Any = None) -> Any:
        first, called = operands[0], f"extern_kernels.{name}"
        layout = ir.FixedLayout(first.get_device(), first.get_dtype(), list(size), strides)
        kind = ir.ExternKernelOut if strides is None else ir.ExternKernelAlloc
        return ir.TensorBox.create(kind(layout, operands, constants, python_kernel_name=called))

    return emit


def strides_for(size: Sequence[Any], is_channels_last: bool) -> Any:
    if is_channels_last:
        return ir.FlexibleLayout.stride_ordered(size, ir.NHWC_STRIDE_ORDER)
    return ir.FlexibleLayout.contiguous_strides(size)
