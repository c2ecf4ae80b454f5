"""Have Dynamo call the `__torch_function__` of an object that is no tensor, as eager mode does.

Left alone, it does not ask such an object about `torch.sparse.mm`, and it traces `obj @ tensor` as
`tensor @ obj`.
"""

import contextlib
import operator

import torch

from ..imports import when_imported

keeps_operand_order = False  # until this is true, `@` with such an object must not be traced


def mend_when_imported() -> None:
    when_imported("torch._dynamo", _mend)


def _mend() -> None:
    global keeps_operand_order
    with contextlib.suppress(AttributeError, ImportError):
        from torch._dynamo.variables.builtin import BUILTIN_TO_TENSOR_RFN_MAP as reversed_methods

        reversed_methods.setdefault(operator.matmul, torch.Tensor.__rmatmul__)
        keeps_operand_order = True
    with contextlib.suppress(AttributeError, ImportError):  # or that function breaks the graph
        from torch._dynamo.variables.torch import get_overridable_functions

        get_overridable_functions().add(torch.sparse.mm)
