"""What each command does."""

import importlib.util
import sys
from argparse import Namespace
from pathlib import Path
from typing import Any, NamedTuple

import torch

from ..calibration import run
from ..errors import InvalidValueError
from ..files.matrices import read_matrix
from ..files.rewriting import rewrite
from ..host import devices, disk
from ..host.progress import Bar
from ..nn.verdict import Request
from ..options import Given, LayerArguments, Options, checked
from ..planning.measuring import check_room
from ..report import benchmark, calibration, checkpoint, environment, overview, text
from ..report.checkpoint import Supposing
from ..weights import synthetic
from ..weights.matrix import DenseMatrix, Matrix, as_matrix


class Outcome(NamedTuple):
    facts: dict[str, Any]
    text: str
    status: int = 0


def info(_: Namespace) -> Outcome:
    facts = environment.environment()
    return Outcome(facts, environment.describe(facts))


def cache(arguments: Namespace) -> Outcome:
    if arguments.profiles and not arguments.action:
        raise InvalidValueError("--profiles goes with `sparsekit cache clear`")
    folder, lines = disk.cache_folder(), []
    facts: dict[str, Any] = {"folder": folder and str(folder)}
    for kind in ("kernels", "profiles"):
        paths = disk.own_files(kind)
        size = sum(path.stat().st_size for path in paths)
        removes = bool(arguments.action) and (kind == "kernels" or arguments.profiles)
        if removes:
            for path in paths:
                path.unlink(missing_ok=True)
        facts[kind] = {"files": len(paths), "nbytes": size, "removed": removes}
        counted = f"{text.plural(len(paths), kind[:-1])}, {text.size(size)}"
        lines.append(f"  removed {counted}" if removes else f"  {counted}")
    shown = "\n".join([text.printable(str(folder)), *lines]) if folder else "The cache is off."
    return Outcome(facts, shown)


def explain(arguments: Namespace) -> Outcome:
    dtype = arguments.dtype and getattr(torch, arguments.dtype)
    supposing = Supposing(dtype, devices.checked(arguments.device), arguments.if_sparsity)
    if arguments.plot:
        _check_plot(arguments.plot)
    _set_threads(arguments.threads)
    facts = checkpoint.facts(arguments.path, Request(_given(arguments)), supposing)
    if arguments.plot:
        overview.plot(facts, arguments.plot)
    return Outcome(facts, overview.describe(facts))


def compress(arguments: Namespace) -> Outcome:
    facts = rewrite(
        arguments.source, arguments.target, arguments.expand, arguments.force, arguments.quantize
    )
    share = facts["nbytes"] / max(facts["dense_nbytes"], 1)
    done = (
        f"Wrote {text.plural(facts['tensors'], 'tensor')} to {facts['path']}: "
        f"{text.size(facts['nbytes'])}, {share:.2f} of their dense size."
    )
    return Outcome(facts, "\n".join(map(text.paragraph, [done, *facts["notes"]])))


def _given(arguments: Namespace) -> Given:
    """The options whose flags were used. A flag has its option's name, and None as its default."""
    flags = {name: getattr(arguments, name, None) for name in LayerArguments.__annotations__}
    return checked({name: value for name, value in flags.items() if value is not None})


def _set_threads(count: int | None) -> None:
    if count:
        torch.set_num_threads(count)


def bench(arguments: Namespace) -> Outcome:
    options = Options().updated(_given(arguments))
    _set_threads(arguments.threads)
    name, matrix = _weight(arguments, max(options.rows))
    with (
        Bar(bar_format="{desc}", file=sys.stderr, disable=None, leave=False) as line,
        torch.no_grad(),
    ):
        facts: dict[str, Any] = {"name": name}
        facts |= benchmark.benchmark(matrix, options, line.set_description_str)
    correct = all(each["correct"] for result in facts["results"] for each in result["backends"])
    return Outcome(facts, benchmark.describe(facts), 0 if correct else 1)


def _weight(arguments: Namespace, rows: int) -> tuple[str, Matrix]:
    shape, sparsity, device = arguments.shape, arguments.sparsity, devices.checked(arguments.device)
    if arguments.file is not None and shape is None and sparsity is None:
        name, weight = read_matrix(arguments.file, arguments.tensor)
        check_room(weight.shape, rows)
        tensor = as_matrix(weight).to_dense()
    elif arguments.file is None and arguments.tensor is None and None not in (shape, sparsity):
        if sparsity == "2:4" and shape[1] % 4:
            raise InvalidValueError(
                f"2:4 needs a width that is a multiple of 4, and got {shape[1]}"
            )
        check_room(shape, rows)
        name = "random weight"
        tensor = (
            synthetic.pruned(shape, 0.5, "2:4")
            if sparsity == "2:4"
            else synthetic.pruned(shape, sparsity)
        )
    else:
        raise InvalidValueError("give either a file, or --shape OUTxIN with --sparsity S")
    if arguments.dtype:
        tensor = tensor.to(getattr(torch, arguments.dtype))
    if tensor.numel() == 0 or not tensor.isfinite().all():
        problem = "holds NaN or Inf" if tensor.numel() else "has no elements"
        raise InvalidValueError(
            f"{name!r} {problem}, so results could not be checked; choose another"
        )
    return name, DenseMatrix(tensor.to(device))


def calibrate(arguments: Namespace) -> Outcome:
    if arguments.plot:
        _check_plot(arguments.plot)
    profile = run.calibrate(
        effort=arguments.effort,
        device=arguments.device,
        dtypes=arguments.dtype,
        threads=arguments.threads,
        output=arguments.output,
    )
    if arguments.plot:
        calibration.plot(profile, arguments.plot)
    facts = calibration.summary(profile)
    return Outcome(facts, calibration.describe(facts))


def _check_plot(path: Path) -> None:
    if importlib.util.find_spec("matplotlib") is None:
        raise InvalidValueError("--plot needs matplotlib; install it, or sparsekit's `plot` extra")
    if path.suffix.lower() not in (".png", ".svg", ".pdf") or not path.parent.is_dir():
        raise InvalidValueError(
            f"cannot draw {path}; name a .png, .svg or .pdf file in a folder that exists"
        )
