"""The private names of torch's that sparsekit uses, and what is lost if one goes missing.

Importing this module never fails for such a name. Most have a substitute that is slower, or that
lacks one feature, and one warning says so. Without those of a tensor subclass, layers cannot be
converted, and the rest of the package still works. `shortcuts.py` has the names that only save
time, and `compiler.py` those of Dynamo and Inductor.
"""

import contextlib
import pkgutil
import sys
import types
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import prune

from ...errors import UnsupportedError, warn
from . import substitutes

REMEDY = (
    "sparsekit is tested with torch 2.11 to 2.16: upgrade sparsekit, or install one of those, as "
    "with `pip install 'torch<2.17'`"
)

# What a missing name costs.
SPEED = "each call takes some microseconds longer"
KERNELS = "products run on torch's own operations"
LAYERS = "layers cannot be converted"
COMPILING = "converted layers may fail under torch.compile"
MODES = "packing or unpacking may fail inside a transform, a trace or a dispatch mode"

# Attributes that other modules read straight from torch's objects, as a subclass would.
ATTRIBUTES = {
    ("module", LAYERS): [
        "_apply",
        "_backward_hooks",
        "_backward_pre_hooks",
        "_buffers",
        "_call_impl",
        "_compiled_call_impl",
        "_forward_hooks",
        "_forward_hooks_with_kwargs",
        "_forward_pre_hooks",
        "_load_state_dict_pre_hooks",
        "_modules",
        "_parameters",
        "_save_to_state_dict",
    ],
    ("parameter", LAYERS): ["_backward_hooks", "_post_accumulate_grad_hooks", "_version"],
    ("operator", LAYERS): ["_schema"],
    ("tensor", "torch's sparse tensors cannot be taken"): ["_indices", "_nnz", "_values"],
    ("pruning hook", "pruning masks cannot be folded in"): ["_tensor_name"],
    ("convolution", "converted convolutions cannot run"): ["_conv_forward"],
    ("optimiser", "keep_pattern cannot be used"): [
        "_optimizer_step_post_hooks",
        "_optimizer_step_pre_hooks",
    ],
}

_missing: dict[str, str] = {}  # the cost of each


def _find(name: str, cost: str, substitute: Any = None) -> Any:
    """Look up `module:attribute`. If it is gone, note the cost and return the substitute."""
    try:
        return pkgutil.resolve_name(name)
    except (AttributeError, ImportError):
        _missing[name.replace(":", ".")] = cost
        return substitute


def _holder(name: str, cost: str, value: Any) -> Any:
    """The module that has the variable `module:attribute`, or else an object with a fixed one."""
    module, attribute = name.split(":")
    if _find(name, cost) is None:
        return types.SimpleNamespace(**{attribute: value})
    return sys.modules[module]


def _nothing(*_: Any) -> None:
    return None


# What state torch is in. Where that cannot be told, the answer is the one that is safe.
are_transforms_active = _find(
    "torch:_C._are_functorch_transforms_active", SPEED, substitutes.are_transforms_active
)
count_dispatch_modes = _find("torch:_C._len_torch_dispatch_stack", KERNELS, lambda: 1)
is_any_autocast_enabled = _find(
    "torch:_C._is_any_autocast_enabled", SPEED, substitutes.is_any_autocast_enabled
)
_compile_context = _find("torch._guards:CompileContext.try_get", COMPILING, _nothing)
_tracing_context = _find("torch._guards:TracingContext.try_get", COMPILING, _nothing)
_forward_ad = _holder("torch.autograd.forward_ad:_current_level", SPEED, 0)
_profiler = _holder(
    "torch.autograd.profiler:_is_profiler_enabled", "the profiler shows no products", False
)

# torch 2.16 has no `torch.jit.trace`.
is_jit_tracing: Any = bool
jit_trace: Any = _nothing
set_jit_trace: Any = _nothing
if hasattr(torch.jit, "trace"):
    is_jit_tracing = _find("torch:_C._is_tracing", SPEED, lambda: jit_trace() is not None)
    jit_trace = _find("torch:_C._get_tracing_state", MODES, _nothing)
    set_jit_trace = _find("torch:_C._set_tracing_state", MODES, _nothing)

# Ways to leave that state for a while.
_stay = contextlib.nullcontext
without_autocast = _find("torch:_C._DisableAutocast", SPEED, substitutes.without_autocast)
without_compiler = _find("torch:_disable_dynamo", "importing takes longer", torch.compiler.disable)
without_dispatch_modes = _find("torch.utils._python_dispatch:_disable_current_modes", MODES, _stay)
without_transforms = _find("torch:_C._DisableFuncTorch", MODES, _stay)

# For a tensor subclass with no memory of its own.
without_subclass_dispatch = _find("torch:_C._DisableTorchDispatch", LAYERS)
without_subclass_functions = _find("torch:_C.DisableTorchFunctionSubclass", LAYERS, _stay)
make_wrapper = _find("torch:Tensor._make_wrapper_subclass", LAYERS)
make_subclass = _find("torch:Tensor._make_subclass", LAYERS)
no_torch_function = _find("torch:_C._disabled_torch_function_impl", LAYERS)
forbid_data_pointer = _find("torch:_C._set_throw_on_mutable_data_ptr", LAYERS)
data_assignment_test = _find("torch:ops.aten._has_compatible_shallow_copy_type.default", LAYERS)
is_fake = _find("torch._subclasses.fake_tensor:is_fake", COMPILING, _nothing)
GraphBreak = _find(
    "torch._subclasses.fake_tensor:UnsupportedOperatorException", COMPILING, UnsupportedError
)
PARAMETER_FLAG = "_is_param"  # the attribute that makes an instance of a subclass a Parameter

# Of torch.distributed, which is too slow to import for the self-check.
SHARD = "_local_tensor"  # a DTensor's attribute
FSDP_MARKS = ("_is_fsdp_managed_module", "_fsdp_flattened")  # on a module, or on its weight

memory_format_of = _find(
    "torch._prims_common:suggest_memory_format", SPEED, substitutes.memory_format_of
)
is_zero_tensor = _find("torch:Tensor._is_zerotensor", SPEED, substitutes.is_zero_tensor)
has_storage = _find("torch:_C._has_storage", SPEED, substitutes.has_storage)
may_be_view = _find("torch:Tensor._is_view", SPEED, lambda _: True)
WrappedHook = _find(
    "torch.nn.modules.module:_WrappedHook", "a bare layer's load hooks get the stock layer", ()
)


def global_hooks() -> list[dict[int, Any]]:
    """The tables of the hooks that run around every module's `forward`."""
    return [nn.modules.module._global_forward_hooks, nn.modules.module._global_forward_pre_hooks]


def is_forward_ad_active() -> bool:
    return _forward_ad._current_level >= 0


def is_profiling() -> bool:
    return _profiler._is_profiler_enabled


def is_instrumented() -> bool:
    """Whether the profiler or forward-mode AD is on: the two states that `likeness` cannot see."""
    return _profiler._is_profiler_enabled or _forward_ad._current_level >= 0


def is_building_graph() -> bool:
    """Whether torch.compile or torch.export is at work on this thread."""
    return _compile_context() is not None or _tracing_context() is not None or is_exporting()


def _exporting_flag() -> bool:
    return torch.compiler._is_exporting_flag


# In torch 2.11, the public function is true in any graph.
is_exporting = _exporting_flag if torch.__version__ < "2.12" else torch.compiler.is_exporting


def is_compiler_imported() -> bool:
    return "torch._dynamo" in sys.modules


def is_lowering_export(caller: Any) -> bool:
    """Whether the stack frame `caller` is in `run_decompositions`, which gives no other sign."""
    return caller.f_globals.get("__name__", "").endswith(".subclass_parametrization")


def node_being_traced() -> Any:
    """The graph node that torch.compile is working on, if any."""
    find = _find("torch._dynamo.utils:get_current_node", COMPILING)  # slow to import beforehand
    if find is None:
        raise UnsupportedError(_lacking({COMPILING}))
    return find()


def library_path() -> str:
    """The shared library through which torch's OpenMP can be found."""
    return torch._C.__file__


def padding_of(convolution: Any) -> list[int]:
    """What `F.pad` takes, for a layer whose `padding_mode` is not "zeros"."""
    return convolution._reversed_padding_repeated_twice


def version_of(tensor: Tensor) -> int:
    return tensor._version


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


def example() -> Tensor:
    return torch.zeros(2, 2, dtype=torch.float32, device="cpu")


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
        tensor = example()
        alias = tensor.detach()
        alias.data = torch.ones(1, dtype=torch.int64, device="cpu")
        before = getattr(alias, "_version", None)
        tensor.add_(1)
        return getattr(alias, "_version", None) != before


def _check_attributes() -> None:
    module = nn.Module()
    module.weight = nn.Parameter(example())
    examples = {
        "module": module,
        "parameter": module.weight,
        "tensor": example(),
        "pruning hook": prune.Identity.apply(module, "weight"),
        "convolution": nn.Conv2d,
        "operator": torch.ops.aten.detach.default,
        "optimiser": _bare_optimizer(),
    }
    for (kind, cost), names in ATTRIBUTES.items():
        gone = [name for name in names if not hasattr(examples[kind], name)]
        _missing.update({f"a {kind}'s {name}": cost for name in gone})
    if not _data_keeps_version_counter():
        _missing["a version counter that outlasts an assignment to `.data`"] = LAYERS


def _lacking(costs: set[str]) -> str:
    names = [name for name, cost in _missing.items() if cost in costs]
    lost = ", and ".join(sorted(costs))
    return f"torch {torch.__version__} lacks {', '.join(names)}, so {lost}. {REMEDY}."


def check_layers() -> None:
    """Raise an error if this torch lacks anything that a converted layer cannot do without."""
    if LAYERS in _missing.values():
        raise UnsupportedError(_lacking({LAYERS}))


def self_check() -> None:
    """Warn of all that this torch lacks, and of what that costs."""
    with torch.inference_mode(False):  # the first use of sparsekit may be inside that mode
        _check_attributes()
    if _missing:
        warn(_lacking(set(_missing.values())))


self_check()
