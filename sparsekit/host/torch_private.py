"""Every private name of torch's that sparsekit uses, and the check that they still work.

Most are required: if one is gone, importing this module raises an error that says what to do. The
rest only save time. Each of those is tried out on first use, and where it misbehaves, a slower way
is taken, with a warning.
"""

import functools
import pkgutil
import sys
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad, profiler
from torch.nn.utils import prune

from ..errors import SparsekitWarning, UnsupportedError
from .concurrency import in_new_thread

Check = Callable[..., bool]

REMEDY = (
    "sparsekit is tested with torch 2.11 to 2.14: upgrade sparsekit, or install one of those, as "
    "with `pip install 'torch<2.15'`"
)

# Attributes that other modules read straight from torch's objects, as a subclass would.
ATTRIBUTES = {
    "module": [
        "_apply",
        "_buffers",
        "_compiled_call_impl",
        "_forward_hooks",
        "_forward_pre_hooks",
        "_load_state_dict_pre_hooks",
        "_modules",
        "_parameters",
        "_save_to_state_dict",
    ],
    "tensor": [
        "_backward_hooks",
        "_indices",
        "_nnz",
        "_post_accumulate_grad_hooks",
        "_values",
        "_version",
    ],
    "pruning hook": ["_tensor_name"],
    "convolution": ["_conv_forward"],
    "operator": ["_schema"],
    "optimiser": ["_optimizer_step_post_hooks", "_optimizer_step_pre_hooks"],
}

_missing: list[str] = []


def _required(name: str) -> Any:
    """Look up `module:attribute`, leaving it to `self_check` to report one that is gone."""
    try:
        return pkgutil.resolve_name(name)
    except (AttributeError, ImportError):
        _missing.append(name.replace(":", "."))
        return None


# What state torch is in.
are_transforms_active = _required("torch:_C._are_functorch_transforms_active")
count_dispatch_modes = _required("torch:_C._len_torch_dispatch_stack")
is_any_autocast_enabled = _required("torch:_C._is_any_autocast_enabled")
is_jit_tracing = _required("torch:_C._is_tracing")
jit_trace = _required("torch:_C._get_tracing_state")
set_jit_trace = _required("torch:_C._set_tracing_state")
_compile_context = _required("torch._guards:CompileContext.try_get")
_tracing_context = _required("torch._guards:TracingContext.try_get")
_required("torch.autograd.forward_ad:_current_level")
_required("torch.autograd.profiler:_is_profiler_enabled")
_required("torch.compiler:_is_exporting_flag")

# Ways to leave that state for a while.
without_autocast = _required("torch:_C._DisableAutocast")
without_compiler = _required("torch:_disable_dynamo")
without_dispatch_modes = _required("torch.utils._python_dispatch:_disable_current_modes")
without_subclass_dispatch = _required("torch:_C._DisableTorchDispatch")
without_subclass_functions = _required("torch:_C.DisableTorchFunctionSubclass")
without_transforms = _required("torch:_C._DisableFuncTorch")

# For a tensor subclass with no memory of its own.
make_wrapper = _required("torch:Tensor._make_wrapper_subclass")
make_subclass = _required("torch:Tensor._make_subclass")
no_torch_function = _required("torch:_C._disabled_torch_function_impl")
forbid_data_pointer = _required("torch:_C._set_throw_on_mutable_data_ptr")
data_assignment_test = _required("torch:ops.aten._has_compatible_shallow_copy_type.default")
is_fake = _required("torch._subclasses.fake_tensor:is_fake")
GraphBreak = _required("torch._subclasses.fake_tensor:UnsupportedOperatorException")
tree_leaves = _required("torch.utils._pytree:tree_leaves")
tree_map_only = _required("torch.utils._pytree:tree_map_only")
PARAMETER_FLAG = "_is_param"  # the attribute that makes an instance of a subclass a Parameter

# Of torch.distributed, which is too slow to import for the self-check.
SHARD = "_local_tensor"  # a DTensor's attribute
FSDP_MARKS = ("_is_fsdp_managed_module", "_fsdp_flattened")  # on a module, or on its weight

memory_format_of = _required("torch._prims_common:suggest_memory_format")
is_zero_tensor = _required("torch:Tensor._is_zerotensor")
has_storage = _required("torch:_C._has_storage")  # a batched gradient has none
is_view = _required("torch:Tensor._is_view")
WrappedHook = _required("torch.nn.modules.module:_WrappedHook")


def is_forward_ad_active() -> bool:
    return forward_ad._current_level >= 0


def is_profiling() -> bool:
    return profiler._is_profiler_enabled


def is_instrumented() -> bool:
    """Whether the profiler or forward-mode AD is on: the two states that `likeness` cannot see."""
    return profiler._is_profiler_enabled or forward_ad._current_level >= 0


def is_building_graph() -> bool:
    """Whether torch.compile or torch.export is at work on this thread."""
    return _compile_context() is not None or _tracing_context() is not None or is_exporting()


def is_exporting() -> bool:
    """Whether torch.export is tracing. In torch 2.11, the public function is true in any graph."""
    return torch.compiler._is_exporting_flag


def is_compiler_imported() -> bool:
    return "torch._dynamo" in sys.modules


def is_lowering_export(caller: Any) -> bool:
    """Whether the stack frame `caller` is in `run_decompositions`, which gives no other sign."""
    return caller.f_globals.get("__name__", "").endswith(".subclass_parametrization")


def node_being_traced() -> Any:
    """The graph node that torch.compile is working on, if any."""
    find = _required("torch._dynamo.utils:get_current_node")  # too slow to import beforehand
    if find is None:
        self_check()
    return find()


def library_path() -> str:
    """The shared library through which torch's OpenMP can be found."""
    return torch._C.__file__


def padding_of(convolution: Any) -> list[int]:
    """What `F.pad` takes, for a layer whose `padding_mode` is not "zeros"."""
    return convolution._reversed_padding_repeated_twice


def version_of(tensor: Tensor) -> int:
    return tensor._version


def storage_identity(tensor: Tensor) -> int:
    return tensor.untyped_storage()._cdata


# The libraries' operators. A backend tries its own out, and refuses if they fail.


def onednn_reorder(weight: Tensor, rows: int) -> Tensor:
    return torch.ops.mkldnn._reorder_linear_weight(weight, rows)


def onednn_nbytes(reordered: Tensor) -> int:
    return int(torch.ops.mkldnn._nbytes(reordered))


def onednn_operator() -> Callable[..., Tensor]:
    """The product, which takes `(x, reordered, bias, "none", [], "")`."""
    return torch.ops.mkldnn._linear_pointwise.default


def cutlass_product(values: Tensor, positions: Tensor, x: Tensor, bias: Tensor | None) -> Tensor:
    """`F.linear` with a weight that was compressed for CUTLASS. The result is a transposed view."""
    if bias is None:
        return torch._sparse_semi_structured_mm(values, positions, x.T).T
    return torch._sparse_semi_structured_addmm(bias, values, positions, x.T).T


def cusparselt_product(packed: Tensor, x: Tensor, bias: Tensor | None) -> Tensor:
    """`F.linear` with a weight that cuSPARSELt compressed. The result is contiguous."""
    return torch._cslt_sparse_mm(packed, x.T, bias, None, None, True)


# What only saves time.


def likeness(*tensors: Tensor) -> Check | None:
    """One quick test that other tensors are like these, in the same state of torch.

    It compares class, dtype, device, layout, shape and strides, and every mode that takes part in
    dispatch: autocast, tracing, transforms and so on.
    """
    return _guard(*tensors) if works("guards") else None


def allocator(
    shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype
) -> Callable[[], Tensor]:
    """A function that does what `torch.empty_strided` does on the CPU, in less time."""
    if not works("allocation"):
        return functools.partial(torch.empty_strided, shape, strides, dtype=dtype, device="cpu")
    return functools.partial(_guards()._empty_strided_cpu, tuple(shape), tuple(strides), dtype)


def direct_apply(function: type[torch.autograd.Function]) -> Callable[..., Tensor]:
    """`function.apply` without its Python wrapper, which only serves functorch's transforms."""
    return super(torch.autograd.Function, function).apply  # type: ignore[misc]


def has_aliases(tensor: Tensor) -> bool | None:
    """Whether any other tensor, array or storage object shares its memory; None if unknown."""
    if not works("alias counts"):
        return None
    return _count_holders(tensor) != _holders_when_alone()


def _guards() -> Any:
    return torch._C._dynamo.guards


def _guard(*tensors: Tensor) -> Check:
    sizes, strides = [list(t.shape) for t in tensors], [list(t.stride()) for t in tensors]
    guards = _guards().TensorGuards(
        *tensors, dynamic_dims_sizes=sizes, dynamic_dims_strides=strides
    )
    return guards.check


def _count_holders(tensor: Tensor) -> tuple[int, int]:
    storage = tensor.untyped_storage()
    return torch._C._storage_Use_Count(storage._cdata), sys.getrefcount(storage)


@functools.cache
def _holders_when_alone() -> tuple[int, int]:
    return _count_holders(_example())


def _example() -> Tensor:
    return torch.zeros(2, 2, dtype=torch.float32, device="cpu")


def _try_guards() -> bool:
    x = _example()
    unlike = [x.double(), x.T, x[:1], x[0], x.to("meta"), nn.Parameter(x, False), None]
    unlike += [torch._neg_view(x), torch._efficientzerotensor(2, 2, dtype=x.dtype, device="cpu")]
    check = _guard(x)
    with torch.autocast("cpu", enabled=not torch.is_autocast_enabled("cpu")):
        ignores_modes = check(x)
    return check(x.clone()) and not ignores_modes and not any(map(check, unlike))


def _try_allocation() -> bool:
    y = _guards()._empty_strided_cpu((2, 3), (3, 1), torch.bfloat16)
    return (y.shape, y.stride(), y.dtype, y.is_cpu) == ((2, 3), (3, 1), torch.bfloat16, True)


def _try_alias_counts() -> bool:
    """A miscount would give stale answers in silence, so every kind of alias must be noticed."""
    ways_to_hold: list[Callable[[Tensor], object]] = [
        Tensor.detach,
        lambda tensor: tensor.detach()[1:],
        lambda tensor: tensor.detach().numpy(),
        lambda tensor: tensor.detach().untyped_storage(),
    ]
    tensor, alone = _example(), _holders_when_alone()
    for hold in ways_to_hold:
        alias = hold(tensor)
        is_noticed = _count_holders(tensor) != alone
        del alias
        if not is_noticed or _count_holders(tensor) != alone:
            return False
    return True


_SHORTCUTS = {
    "guards": (_try_guards, "each call takes a few microseconds longer"),
    "allocation": (_try_allocation, "each call takes a microsecond longer"),
    "alias counts": (_try_alias_counts, "a layer that was written to runs dense until `convert`"),
}
_outcomes: dict[str, bool] = {}


def works(shortcut: str) -> bool:
    """Whether a shortcut behaves as it should. The first answer of no comes with a warning."""
    if shortcut not in _outcomes:
        attempt, cost = _SHORTCUTS[shortcut]
        try:
            _outcomes[shortcut] = in_new_thread(attempt)  # where no mode of the caller's is on
        except (AttributeError, RuntimeError, TypeError):
            _outcomes[shortcut] = False
        if not _outcomes[shortcut]:
            message = f"torch {torch.__version__} has changed its {shortcut}, so {cost}. {REMEDY}."
            warnings.warn(message, SparsekitWarning, stacklevel=2)
    return _outcomes[shortcut]


def _bare_optimizer() -> torch.optim.Optimizer:
    """An optimiser as unpickling makes it. Its constructor would import the compiler."""

    class Bare(torch.optim.Optimizer):
        pass

    optimizer = object.__new__(Bare)
    optimizer.__setstate__({"defaults": {}})
    return optimizer


def _data_keeps_version_counter() -> bool:
    """Without this, a compiled backward pass would miss a write to the weight."""
    with torch.inference_mode(False):
        tensor = _example()
        alias = tensor.detach()
        alias.data = torch.ones(1, dtype=torch.int64, device="cpu")
        before = getattr(alias, "_version", None)
        tensor.add_(1)
        return getattr(alias, "_version", None) != before


def self_check() -> None:
    """Raise an error if this torch lacks anything that sparsekit cannot do without."""
    module = nn.Module()
    module.weight = nn.Parameter(_example())
    examples = {
        "module": module,
        "tensor": module.weight,
        "pruning hook": prune.Identity.apply(module, "weight"),
        "convolution": nn.Conv2d,
        "operator": torch.ops.aten.detach.default,
        "optimiser": _bare_optimizer(),
    }
    missing = _missing + [
        f"a {kind}'s {name}"
        for kind, names in ATTRIBUTES.items()
        for name in names
        if not hasattr(examples[kind], name)
    ]
    if not _data_keeps_version_counter():
        missing.append("a version counter that outlasts an assignment to `.data`")
    if missing:
        raise UnsupportedError(f"torch {torch.__version__} lacks {', '.join(missing)}. {REMEDY}.")


with torch.inference_mode(False):  # the first use of sparsekit may be inside that mode
    self_check()
