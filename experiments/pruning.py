"""Prune a transformer in place: by magnitude, or by Wanda (Sun, Liu, Bair and Kolter, 2023)."""

import contextlib

from torch import Tensor, nn


def prune_rows(linear: nn.Linear, scores: Tensor, sparsity: float | str) -> None:
    """Zero the weights that score least in each row, or for "2:4" in each group of four."""
    groups = scores.view(-1, 4) if sparsity == "2:4" else scores
    count = 2 if sparsity == "2:4" else round(sparsity * groups.shape[1])
    least = groups.topk(count, dim=1, largest=False, sorted=False).indices
    linear.weight.data.view(groups.shape).scatter_(1, least, 0)


def linears(module: nn.Module) -> list[nn.Linear]:
    return [each for each in module.modules() if isinstance(each, nn.Linear)]


def by_magnitude(blocks: nn.Module, sparsity: float | str) -> None:
    for linear in linears(blocks):
        prune_rows(linear, linear.weight.abs().float(), sparsity)


def by_wanda(model: nn.Module, blocks: nn.ModuleList, ids: Tensor, sparsity: float | str) -> None:
    """A weight scores its size times the norm of its input. Each block sees what the pruned ones
    before it make of the text `ids`."""
    hidden, others = _input_of(blocks[0], lambda: model(ids, use_cache=False))
    for block in blocks:
        norms = {}

        def record(linear, inputs, norms=norms):
            norms[linear] = inputs[0].flatten(0, -2).float().norm(dim=0)

        with contextlib.ExitStack() as hooks:
            for linear in linears(block):
                hooks.enter_context(linear.register_forward_pre_hook(record))
            block(hidden, **others)
        for linear, norm in norms.items():
            prune_rows(linear, linear.weight.abs().float() * norm, sparsity)
        result = block(hidden, **others)
        hidden = result[0] if isinstance(result, tuple) else result


class _ArrivedError(Exception):
    pass


def _input_of(block, run):
    def stop(_, args, kwargs):
        raise _ArrivedError(args[0], kwargs)

    with block.register_forward_pre_hook(stop, with_kwargs=True):
        try:
            run()
        except _ArrivedError as arrival:
            return arrival.args
    raise SystemExit("the model never called its first block")
