"""What each command does."""

import importlib.util
from argparse import Namespace
from pathlib import Path
from typing import Any, NamedTuple

import torch

from ..calibration import run
from ..errors import InvalidValueError
from ..files.rewriting import rewrite
from ..host import devices, disk
from ..nn.convert.request import Request
from ..options import Given, LayerArguments, Options, checked
from ..report import calibration, environment, text
from ..report.compare import tradeoff
from ..report.explain import checkpoint, overview
from ..report.explain.checkpoint import Supposing
from . import benching, pruning


class Outcome(NamedTuple):
    facts: dict[str, Any]
    text: str
    status: int = 0


def set_up(arguments: Namespace) -> None:
    """Act on the flags that commands share."""
    if plot := getattr(arguments, "plot", None):
        _check_plot(plot)
    if isinstance(threads := getattr(arguments, "threads", None), int):  # calibrate takes a list
        torch.set_num_threads(threads)


def info(_: Namespace) -> Outcome:
    facts = environment.environment()
    return Outcome(facts, environment.describe(facts))


def cache(arguments: Namespace) -> Outcome:
    if arguments.profiles and not arguments.action:
        raise InvalidValueError("--profiles goes with `sparsekit cache clear`")
    folder, lines = disk.cache_folder(), []
    facts: dict[str, Any] = {"folder": folder and str(folder)}
    for kind in ("kernels", "probes", "profiles"):
        paths = disk.own_files(kind)
        size = sum(path.stat().st_size for path in paths)
        removes = bool(arguments.action) and (kind != "profiles" or arguments.profiles)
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
    facts = checkpoint.facts(arguments.path, Request(_given(arguments)), supposing)
    if arguments.plot:
        overview.plot(facts, arguments.plot)
    return Outcome(facts, overview.describe(facts))


def prune(arguments: Namespace) -> Outcome:
    facts = pruning.run(arguments)
    if arguments.plot:
        tradeoff.plot(facts, arguments.plot)
    return Outcome(facts, tradeoff.describe(facts))


def compress(arguments: Namespace) -> Outcome:
    facts = rewrite(
        arguments.source, arguments.target, arguments.expand, arguments.force, arguments.quantize
    )
    share = facts["nbytes"] / max(facts["dense_nbytes"], 1)
    done = (
        f"Wrote {text.plural(facts['tensors'], 'tensor')} to {facts['path']}: "
        f"{text.size(facts['nbytes'])}, {share:.2f} of their dense size."
    )
    return Outcome(facts, text.lines([done, *facts["notes"]]))


def _given(arguments: Namespace) -> Given:
    """The options whose flags were used. A flag has its option's name, and None as its default."""
    flags = {name: getattr(arguments, name, None) for name in LayerArguments.__annotations__}
    return checked({name: value for name, value in flags.items() if value is not None})


def bench(arguments: Namespace) -> Outcome:
    options = Options().updated(_given(arguments))
    facts = benching.facts(arguments, options)
    status = 1 if benching.wrong_results(facts) else 0
    return Outcome(facts, benching.describe(facts, arguments.verbose), status)


def calibrate(arguments: Namespace) -> Outcome:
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
    return Outcome(facts, calibration.describe(facts, arguments.verbose))


def _check_plot(path: Path) -> None:
    if importlib.util.find_spec("matplotlib") is None:
        raise InvalidValueError("--plot needs matplotlib; install it, or sparsekit's `plot` extra")
    if path.suffix.lower() not in (".png", ".svg", ".pdf") or not path.parent.is_dir():
        raise InvalidValueError(
            f"cannot draw {path}; name a .png, .svg or .pdf file in a folder that exists"
        )
