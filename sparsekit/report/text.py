"""Figures and tables as people read them."""

import os
import shlex
import textwrap
import unicodedata
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

Columns = Mapping[str, Sequence[str]]  # the cells under each header
Show = Callable[[Any], str]

WIDTH = 100
NO_GRAD = (
    "Times are for torch.no_grad(). With gradients on, each call takes some microseconds more."
)
ROWS = "Rows are the tokens or samples in one call; generating text is 1 row."
NO_LABELS = "No labels were used: this tells how far the outputs moved, not whether they are right."
_CALIBRATE = "Run `sparsekit calibrate`."
_BASIS_NOTES = {
    "default": f"Not calibrated: this uses conservative default prices. {_CALIBRATE}",
    "probed": f"Not calibrated: this uses default prices, scaled by a quick timing. {_CALIBRATE}",
    "estimated": f"Estimated: this dtype or thread count was not calibrated. {_CALIBRATE}",
    "similar": "Some layers were not timed themselves: they take the timings of a similar weight.",
}


def duration(seconds: float | None) -> str:
    if seconds is None:
        return "-"
    scale, unit = (1, "s") if seconds >= 1 else (1e3, "ms") if seconds >= 1e-3 else (1e6, "us")
    return f"{_three_digits(seconds * scale)} {unit}"


def size(count: float) -> str:
    for unit, scale in [("GB", 1e9), ("MB", 1e6), ("kB", 1e3)]:
        if count >= scale:
            return f"{_three_digits(count / scale)} {unit}"
    return f"{count:.0f} B"


def saving(facts: Mapping[str, Any]) -> str:
    """What some weights hold, beside their dense size."""
    return f"{size(facts['nbytes'])} in place of {size(facts['dense_nbytes'])}"


def number(count: int | None) -> str:
    """A count of rows or columns, where None stands for those of an example."""
    return "example" if count is None else f"{count:,}"


def ratio(value: float | None) -> str:
    return "-" if value is None else f"{value:.2f}x"


def about(value: float | None) -> str:
    return "-" if value is None else f"~{value:.1f}x"


def span(ratios: Iterable[float]) -> str:
    """The least and the greatest of some ratios, or one of them if they read the same."""
    ordered = sorted(ratios)
    return " to ".join(dict.fromkeys(f"{each:.1f}x" for each in (ordered[0], ordered[-1])))


def threshold(sparsity: float | None) -> str:
    """The sparsity from which zeros pay."""
    return "never" if sparsity is None else f"{sparsity * 100:g}%"


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def rows_of(count: int | None) -> str:
    return "the example's rows" if count is None else plural(count, "row")


def place(hardware: str, threads: int) -> str:
    return f"{plural(threads, 'thread')} on the CPU" if hardware == "cpu" else hardware


def percent(share: float) -> str:
    """A share as a percentage, with enough digits that nearly all never reads as all."""
    digits = next((d for d in range(1, 8) if round(share * 100, d) < 100), 1)
    return f"{share:.{digits}%}"


def table(columns: Columns, left: Sequence[int] = (0,), cuts_names: bool = False) -> str:
    """Lay out a table. Figures are aligned right, and the columns in `left` hold words.

    With `cuts_names`, the names in the first column lose their starts if lines are too long.
    """
    from tabulate import tabulate  # late, so that --help need not wait for it

    first, names = next(iter(columns.items()))
    rows = list(zip(*columns.values(), strict=True))
    align = ["left" if i in left else "right" for i in range(len(columns))] if rows else None
    laid_out = tabulate(rows, list(columns), disable_numparse=True, colalign=align)
    if not cuts_names or (excess := len(laid_out.splitlines()[1]) - WIDTH) <= 0:
        return laid_out
    room = max(max(map(len, names)) - excess, 12)
    names = [name if len(name) <= room else f"...{name[3 - room :]}" for name in names]
    return table({**columns, first: names}, left)


def column(records: Iterable[Mapping[str, Any]], key: str, show: Show = str) -> list[str]:
    """The cells that show one fact of each record."""
    return [show(each[key]) for each in records]


def paragraph(words: str, indent: str = "") -> str:
    return textwrap.fill(
        printable(words),
        WIDTH,
        initial_indent=indent,
        subsequent_indent=indent * 2,
        break_on_hyphens=False,
    )


def lines(sentences: Iterable[str]) -> str:
    """Each on a new line, wrapped."""
    return "\n".join(map(paragraph, sentences))


def blocks(parts: Iterable[str]) -> str:
    """Those that are not empty, with a blank line between."""
    return "\n\n".join(filter(None, parts))


def weight_summary(structure: Mapping[str, Any], dtype: str, quantize: str | None = None) -> str:
    """One line on a weight, from its `Structure.to_dict()`."""
    n_out, n_in = structure["shape"]
    head = f"{n_out}x{n_in} {dtype}"
    if quantize:
        head += f" as {quantize}"
    if structure["nnz"] == n_out * n_in:
        return f"{head}, with no zeros."
    pattern = structure["pattern"]
    if pattern == "block":
        pattern = "{}x{} blocks".format(*structure["block_shape"])
    empty = [
        f", {plural(structure[f'empty_{line}s'], f'empty {line}')}"
        for line in ("row", "column")
        if structure[f"empty_{line}s"]
    ]
    return f"{head}, {percent(structure['sparsity'])} zeros, {pattern}{''.join(empty)}."


def refusals(reasons: Mapping[str, str]) -> list[str]:
    """The lines that say why backends cannot run. Those with the same reason share a line."""
    names: dict[str, list[str]] = {}
    for name, reason in reasons.items():
        names.setdefault(reason, []).append(name)
    lines = [paragraph(f"{', '.join(group)}: {reason}", "  ") for reason, group in names.items()]
    return ["Refused:\n" + "\n".join(lines)] if lines else []


def basis_note(bases: Iterable[str]) -> list[str]:
    """The note on the least certain of these bases, if it needs one."""
    found = set(bases)
    return [note for basis, note in _BASIS_NOTES.items() if basis in found][:1]


def printable(name: str) -> str:
    """The text without control characters. Names come from files, and must not steer a terminal."""
    return "".join(c if _is_harmless(c) else ascii(c)[1:-1] for c in name)


def shell_word(path: str) -> str:
    """A path as a shell must be given it, in characters that `printable` leaves alone."""
    path = f"./{path}" if path.startswith("-") else path
    if printable(path) == path:
        return shlex.quote(path)
    codes = os.fsencode(path)
    return "$'" + "".join(chr(c) if bytes([c]).isalnum() else f"\\x{c:02x}" for c in codes) + "'"


def _is_harmless(character: str) -> bool:
    return character.isprintable() or unicodedata.category(character) == "Zs"  # any kind of space


def _three_digits(value: float) -> str:
    return f"{value:.{2 if value < 10 else 1 if value < 100 else 0}f}"
