"""Who else can reach a tensor's memory."""

from torch import Tensor

from ...host.torch_private import shortcuts


def may_be_aliased(tensor: Tensor) -> bool:
    """Whether anything else might write to it. Where that cannot be told, the answer is yes.

    `tensor` itself must be private: only aliases of it are ever handed out.
    """
    return is_in_shared_memory(tensor) or shortcuts.has_aliases(tensor) is not False


def is_in_shared_memory(tensor: Tensor) -> bool:
    """Whether another process may read and write it."""
    return tensor.is_cpu and tensor.is_shared()


def share_storage(one: Tensor, other: Tensor) -> bool:
    return one.untyped_storage() is other.untyped_storage()


def is_foreign(tensor: Tensor) -> bool:
    """Whether its memory may belong to NumPy or a mapped file, whose users cannot be counted."""
    return not tensor.untyped_storage().resizable()
