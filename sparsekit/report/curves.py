"""The picture of speed-up against sparsity, beside what one could use instead."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

OURS, OURS_INT8, DENSE_INT8 = "sparsekit", "sparsekit, int8", "dense int8"
BEST_DENSE, STOCK, TORCH_CSR = "best dense", "F.linear", "torch CSR"
_STYLES: dict[str, dict[str, Any]] = {
    OURS_INT8: {"color": "tab:orange", "linewidth": 2.4},
    OURS: {"color": "tab:blue", "linewidth": 2.4},
    DENSE_INT8: {"color": "tab:orange", "linestyle": "--"},
    BEST_DENSE: {"color": "black", "linestyle": "--"},
    STOCK: {"color": "grey", "linestyle": ":"},
    TORCH_CSR: {"color": "tab:green"},
}
LABELS = tuple(_STYLES)

Lines = Mapping[str, Sequence[float]]  # by label: the speed-up over the best dense at each sparsity


def draw(
    panels: Sequence[Mapping[str, Lines]], sparsities: Sequence[float], title: str, path: Path
) -> None:
    """`panels` has a mapping for each row of the picture, from a panel's heading to its lines."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 0.6 + 3.6 * len(panels)), layout="constrained")
    grid = figure.subplots(len(panels), len(panels[0]), sharey="row", squeeze=False)
    handles = {}
    for row, own in zip(grid, panels, strict=True):
        for axes, (heading, lines) in zip(row, own.items(), strict=True):
            for label in (label for label in LABELS if label in lines):
                (handles[label],) = axes.plot(sparsities, lines[label], **_STYLES[label])
            axes.set_yscale("log", base=2)
            axes.xaxis.set_major_formatter("{x:.0%}")
            axes.yaxis.set_major_formatter("{x:.3g}×")
            axes.set(title=heading, xlabel="zeros", xlim=(0, max(sparsities)))
            axes.grid(linewidth=0.3)
        row[0].set_ylabel("speed-up over the best dense")
    figure.suptitle(title)
    figure.legend(handles.values(), handles, loc="outside right center")
    figure.savefig(path, dpi=110)
