"""The command line's grammar. It imports neither torch nor numba, so that --help is quick."""

import argparse
import re
from pathlib import Path
from typing import NoReturn

from .. import __version__
from ..weights.formats import FLOAT_FORMATS, FORMATS, quantized_names

DTYPES = tuple(each.name for each in FLOAT_FORMATS)
_FILE = "a checkpoint, a Hugging Face folder or hub id, or a matrix file"
_DEVICE = "cpu (the default), cuda or cuda:N"
_SHORT_DTYPES = {each.short_name: each.name for each in FORMATS.values()}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {message} (see {self.prog} --help)\n")


def parser() -> argparse.ArgumentParser:
    top = _Parser(
        prog="sparsekit", description="Choose between sparse and dense matmul by measurement."
    )
    top.add_argument("--version", action="version", version=f"sparsekit {__version__}")
    commands = top.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(name: str, purpose: str) -> argparse.ArgumentParser:
        sub = commands.add_parser(name, help=purpose, description=purpose, allow_abbrev=False)
        sub.add_argument("--json", action="store_true", help="print the result as JSON")
        return sub

    explain = command("explain", "tell what a checkpoint would gain, reading one weight at a time")
    explain.add_argument("path", help=_FILE)
    _add_conditions(explain)
    explain.add_argument(
        "--if-sparsity",
        type=parse_sparsity,
        metavar="S",
        help="ask before pruning: a share of zeros, such as 0.7, or 2:4",
    )
    explain.add_argument(
        "--measure",
        action="store_true",
        default=None,
        help="time the close candidates in place of predicting",
    )
    _add_plot(explain, "each layer's speed-up", "speedups.png")

    _add_pruning(command("prune", "prune a text model, and measure its speed against its loss"))

    compress = command("compress", "write a checkpoint without its zeros, or with them again")
    compress.add_argument("source", metavar="IN", help=_FILE)
    compress.add_argument("target", metavar="OUT", type=Path, help="a .safetensors file to write")
    compress.add_argument("--expand", action="store_true", help="write plain safetensors")
    _add_quantize(compress, "round the linear layers' weights to bytes")
    compress.add_argument("--force", action="store_true", help="replace OUT if it exists")

    bench = command("bench", "check and time every backend on one weight")
    bench.add_argument("file", nargs="?", help=_FILE)
    bench.add_argument(
        "--tensor",
        metavar="NAME",
        help="which matrix of the file (default: the one with the most zeros)",
    )
    bench.add_argument(
        "--shape", type=_shape, metavar="OUTxIN", help="a random weight of this shape"
    )
    bench.add_argument(
        "--sparsity",
        type=parse_sparsity,
        metavar="S",
        help="its share of zeros, such as 0.9, or 2:4",
    )
    _add_conditions(bench)
    bench.add_argument(
        "--working-set",
        type=_count,
        metavar="BYTES",
        help="weights used between two calls: a model's size, to time reads from memory",
    )

    calibrate = command("calibrate", "measure this machine and store its profile")
    efforts = calibrate.add_mutually_exclusive_group()
    for effort, takes in [("quick", "about 20 seconds"), ("thorough", "about 7 minutes")]:
        efforts.add_argument(
            f"--{effort}",
            dest="effort",
            action="store_const",
            const=effort,
            help=f"on a CPU, {takes}",
        )
    calibrate.set_defaults(effort="default")
    calibrate.add_argument(
        "--threads", type=_threads, nargs="+", metavar="N", help="default: torch's"
    )
    calibrate.add_argument(
        "--dtype",
        type=parse_dtype,
        choices=list(FORMATS),
        nargs="+",
        help="default: all but float64",
    )
    calibrate.add_argument("--device", default="cpu", help=_DEVICE)
    calibrate.add_argument(
        "--output", type=Path, metavar="FILE", help="write here, not to this machine's profile"
    )
    _add_plot(calibrate, "speed-up against sparsity", "crossover.png")
    for each in (bench, calibrate):
        each.add_argument("--verbose", action="store_true", help="show every backend too")

    cache = command("cache", "show the compiled kernels and profiles on disk, or remove them")
    cache.add_argument("action", nargs="?", choices=["clear"], help="remove the kernels and probes")
    cache.add_argument("--profiles", action="store_true", help="with clear: the profiles too")

    command("info", "show the machine, versions, backends and profile")
    return top


def _add_pruning(prune: argparse.ArgumentParser) -> None:
    prune.add_argument("model", metavar="MODEL", help="a Hugging Face folder or hub id")
    prune.add_argument("out", metavar="OUT", nargs="?", type=Path, help="a folder to write")
    data = prune.add_mutually_exclusive_group(required=True)
    data.add_argument(
        "--text",
        type=Path,
        metavar="FILE",
        help="UTF-8 text like that which the model will meet: half to prune by, half to judge on",
    )
    data.add_argument(
        "--pairs",
        type=Path,
        metavar="FILE",
        help="for a model that scores pairs: UTF-8 lines of two texts, with a tab between",
    )
    prune.add_argument(
        "--sparsity",
        type=parse_sparsity,
        nargs="+",
        required=True,
        metavar="S",
        help="shares of zeros to try, such as 0.5 0.7, or 2:4",
    )
    _add_quantize(prune, "round the pruned models' weights and inputs to bytes too")
    prune.add_argument(
        "--max-loss",
        type=_loss,
        metavar="L",
        help="write the fastest variant whose loss, by the strictest measure, is within this",
    )
    prune.add_argument(
        "--tokens", type=_count, default=4096, metavar="N", help="to prune by (default: 4096)"
    )
    prune.add_argument("--dtype", type=parse_dtype, choices=DTYPES[:3], help="default: the model's")
    prune.add_argument("--threads", type=_threads, metavar="N", help="default: torch's")
    _add_plot(prune, "speed against loss", "tradeoff.png")
    prune.add_argument("--force", action="store_true", help="write over OUT and the plot")


def _loss(value: str) -> float:
    try:
        loss = float(value)
    except ValueError:
        loss = -1
    if not 0 <= loss < float("inf"):
        raise argparse.ArgumentTypeError(f"{value!r} is not a loss of 0 or more, such as 0.05")
    return loss


def _add_conditions(command: argparse.ArgumentParser) -> None:
    command.add_argument(
        "--rows", type=_count, nargs="+", metavar="N", help="rows of input (default: 1 16 128 1024)"
    )
    command.add_argument(
        "--dtype", type=parse_dtype, choices=DTYPES, help="default: the file's, or float32"
    )
    _add_quantize(command, "round the weights to bytes, and on a CPU each input too")
    command.add_argument("--threads", type=_threads, metavar="N", help="default: torch's")
    command.add_argument("--device", default="cpu", help=_DEVICE)


def _add_quantize(command: argparse.ArgumentParser, effect: str) -> None:
    command.add_argument("--quantize", choices=quantized_names(), help=effect)


def _add_plot(command: argparse.ArgumentParser, what: str, default: str) -> None:
    command.add_argument(
        "--plot",
        type=Path,
        nargs="?",
        const=Path(default),
        metavar="FILE",
        help=f"draw {what} (default: {default}); needs matplotlib",
    )


def _shape(value: str) -> tuple[int, int]:
    found = re.fullmatch(r"([1-9][0-9]{0,9})[xX×]([1-9][0-9]{0,9})", value)
    if found is None:
        raise argparse.ArgumentTypeError(f"{value!r} is not a shape such as 3072x768")
    return int(found[1]), int(found[2])


def parse_sparsity(value: str) -> float | str:
    if value == "2:4":
        return value
    try:
        share = float(value[:-1]) / 100 if value.endswith("%") else float(value)
    except ValueError:
        share = -1
    if not 0 <= share <= 1:
        raise argparse.ArgumentTypeError(
            f"{value!r} is not a share from 0 to 1, a percentage, or 2:4"
        )
    return share


def _count(value: str) -> int:
    if not re.fullmatch(r"[1-9][0-9]{0,17}", value):
        raise argparse.ArgumentTypeError(f"{value!r} is not a whole number above zero")
    return int(value)


def _threads(value: str) -> int:
    if _count(value) > 1024:
        raise argparse.ArgumentTypeError(f"{value} threads are too many; the limit is 1024")
    return int(value)


def parse_dtype(value: str) -> str:
    return _SHORT_DTYPES.get(value, value)
