"""What a calibration found: from what sparsity zeros pay, and its picture."""

import dataclasses
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from ..backends.contract import Backend, Problem
from ..backends.registry import BACKENDS, CPU, DENSE, TORCH_CSR, dense_int8
from ..host import devices
from ..planning import planner
from ..planning.estimator import Estimator
from ..planning.prices import Pricing, price
from ..planning.profiles import Profile, Section
from ..weights.formats import FORMATS, INT8, quantized
from ..weights.matrix import operand_dtype
from ..weights.structure import imagined
from . import crossover, curves, gpu, text
from .explain.layers import NOTICEABLE

SHAPE = (3072, 768)  # the feed-forward layer of a base-sized transformer
GPU_SHAPE = (14336, 4096)  # and that of one with 7 billion weights
GPU_WEIGHTS = {"no zeros": 0.0, "50% zeros": 0.5, "70% zeros": 0.7, "90% zeros": 0.9, "2:4": 0.5}
GPU_ROWS = (1, 16)
ROWS = (1, 4, 16, 128, 1024)
FEW, MANY = 1, 128
LARGE_MODEL = 1 << 30  # bytes of weights, which no cache holds
DRAWN = [percent / 100 for percent in range(96)]


def summary(profile: Profile) -> dict[str, Any]:
    return {
        "path": profile.path and str(profile.path),
        "shape": list(SHAPE),
        "rows": list(ROWS),
        "sections": [_section(profile, section) for section in _present(profile)],
    }


def _devices() -> dict[str, torch.device]:
    return {"cpu": CPU} | {
        label: each
        for each in devices.gpus()[::-1]
        if (card := devices.gpu(each))
        for label in (card.label, card.label_for("float32"))
    }


def _present(profile: Profile) -> list[Section]:
    """The sections for this host's devices. A shared profile may have other hosts' GPUs too."""
    return [s for s in profile.sections if s.device in _devices() and s.dtype in FORMATS]


def _setting(profile: Profile, section: Section) -> tuple[Problem, Pricing]:
    format, device = FORMATS[section.dtype], _devices()[section.device]
    on_gpu = section.device != "cpu"
    structure = imagined(GPU_SHAPE if on_gpu else SHAPE, 0)
    problem = Problem.here(structure, operand_dtype(format, on_gpu), device, format=format)
    return dataclasses.replace(problem, threads=section.threads), price(profile, *section.key)


def _section(profile: Profile, section: Section) -> dict[str, Any]:
    problem, pricing = _setting(profile, section)
    lines, seen = [], set()
    for pattern in ("unstructured", "block", "2:4"):
        example = crossover.imagine(problem, pricing, 0.5, pattern)
        for backend in crossover.SPARSE_BACKENDS:
            if backend in seen or backend.refusal(example.problem):
                continue
            seen.add(backend)  # a backend for any pattern has the same figures for the others
            if pattern == "2:4":
                figures = {"speedup": [crossover.gain(example, [backend], rows) for rows in ROWS]}
            else:
                figures = {
                    "break_even": [
                        crossover.break_even(problem, pricing, r, [backend], pattern) for r in ROWS
                    ]
                }
            lines.append({"backend": backend.name, "pattern": pattern, **figures})
    facts = {
        name: getattr(section, name)
        for name in ("device", "dtype", "threads", "held_out_error", "busy")
    }
    in_a_model = dataclasses.replace(problem, working_set=LARGE_MODEL)
    pays_from = [crossover.break_even(in_a_model, pricing, r, margin=NOTICEABLE) for r in ROWS]
    facts |= {"crossovers": lines, "pays_from": pays_from}
    return facts | {"speedups": _on_a_gpu(problem, pricing)} if problem.gpu else facts


def _on_a_gpu(problem: Problem, pricing: Pricing) -> list[dict[str, Any]]:
    """Some weights' speed-ups over `F.linear` at each of GPU_ROWS, eager and in a CUDA graph."""
    found = []
    for label, sparsity in GPU_WEIGHTS.items():
        own = crossover.imagine(problem, pricing, sparsity, label)
        backends, figures = planner.allowed(own.problem, None), {}
        for mode in gpu.MODES:
            estimator = own.frozen(mode == "graph")
            times = [(crossover.fastest(estimator, backends, n), n) for n in GPU_ROWS]
            figures[mode] = [best and estimator(DENSE, n).seconds / best[0] for best, n in times]
        if sparsity or problem.format.is_quantized:
            found.append({"weight": label, **figures})
    return found


def _gpu_table(sections: Sequence[Mapping[str, Any]]) -> str:
    lines = [(each["dtype"], line) for each in sections for line in each.get("speedups", ())]
    columns = {"weight": [f"{dtype}, {line['weight']}" for dtype, line in lines]}
    for i, count in enumerate(GPU_ROWS):
        for mode, words in gpu.MODES.items():
            cells = [text.ratio(line[mode][i]) for _, line in lines]
            columns[f"{text.plural(count, 'row')}, {words}"] = cells
    about = "For a {}x{} layer on a GPU. ".format(*GPU_SHAPE) + gpu.LEGEND
    return f"{text.table(columns)}\n{text.paragraph(about)}" if lines else ""


def describe(facts: Mapping[str, Any], is_verbose: bool) -> str:
    sections = facts["sections"]
    has_places = len({(each["device"], each["threads"]) for each in sections}) > 1
    columns = {"zeros pay from": [_title(s) if has_places else s["dtype"] for s in sections]}
    for i, count in enumerate(facts["rows"]):
        columns[text.plural(count, "row")] = [text.threshold(s["pays_from"][i]) for s in sections]
    has_gpu = any("speedups" in each for each in sections)
    errors = [each["held_out_error"] for each in sections]
    about = [
        text.ROWS,
        "To pay is to run a tenth faster than the same weight would with no zeros. The figures are "
        "for a {}x{} layer of a large model.".format(*facts["shape"])
        + " On a GPU it is {}x{}, in eager calls.".format(*GPU_SHAPE) * has_gpu,
        f"On weights left out of the fit, speed-ups were off by up to {max(errors):.0%} (median).",
    ]
    parts = [
        text.paragraph(_headline(sections)),
        text.table(columns),
        text.lines(about),
        _gpu_table(sections),
        f"Stored in {text.printable(facts['path'])}" if facts["path"] else "Not stored.",
    ]
    return text.blocks(parts + _backends(facts) if is_verbose else parts)


def _headline(sections: Sequence[Mapping[str, Any]]) -> str:
    """One row and many, on the first device, in its first float format and in int8."""
    firsts: dict[bool, Mapping[str, Any]] = {}
    device = sections[0]["device"]
    own = [each for each in sections if each["device"] == device]
    halves = [
        each for each in own if "speedups" in each and FORMATS[each["dtype"]].value_bytes == 2
    ]
    if halves:
        gains = {line["weight"]: text.ratio(line["graph"][0]) for line in halves[0]["speedups"]}
        return (
            f"On the {device}, one row in a CUDA graph runs at {gains['50% zeros']} the speed of "
            f"F.linear with 50% zeros in {halves[0]['dtype']}, and at {gains['2:4']} with 2:4."
        )
    for each in sorted(own, key=lambda section: list(FORMATS).index(section["dtype"])):
        firsts.setdefault(FORMATS[each["dtype"]].is_quantized, each)

    def starts(section: Mapping[str, Any], rows: int) -> str:
        sparsity = section["pays_from"][ROWS.index(rows)]
        return "never" if sparsity is None else f"from {text.threshold(sparsity)}"

    clauses = [
        f"in {each['dtype']} {starts(each, FEW)} for one row and {starts(each, MANY)} for many"
        for each in firsts.values()
    ]
    place = "this machine" if device == "cpu" else f"the {device}"
    return f"On {place}, zeros pay {', and '.join(clauses)}."


def _backends(facts: Mapping[str, Any]) -> list[str]:
    parts = [
        text.paragraph(
            "The sparsity from which each backend beats the best dense, for a {}x{} weight (in "
            "cache, on a CPU). At 0% the gain is the kernel's own, not sparsity's. "
            "For 2:4, whose sparsity is fixed, its speed-up.".format(*facts["shape"])
        )
    ]
    for section in facts["sections"]:
        lines = section["crossovers"]
        columns = {
            "backend": text.column(lines, "backend"),
            "pattern": text.column(lines, "pattern"),
        }
        for i, count in enumerate(facts["rows"]):
            columns[text.plural(count, "row")] = [_crossover(line, i) for line in lines]
        parts.append(f"{text.paragraph(_title(section))}:\n{text.table(columns, left=(0, 1))}")
    return parts


def _title(section: Mapping[str, Any]) -> str:
    return f"{section['dtype']}, {text.place(section['device'], section['threads'])}"


def _crossover(line: Mapping[str, Any], i: int) -> str:
    if "speedup" in line:
        return text.ratio(line["speedup"][i])
    return text.threshold(line["break_even"][i])


def plot(profile: Profile, path: Path) -> None:
    """Draw the predicted speed-up against sparsity, for one row and many, in each float section."""
    sections = _present(profile)
    floats = [each for each in sections if not FORMATS[each.dtype].is_quantized]
    panels = [
        {
            f"{each.dtype}, {text.plural(rows, 'row')}, {text.place(each.device, each.threads)}": (
                _lines(profile, each, rows)
            )
            for rows in (FEW, MANY)
        }
        for each in floats or sections
    ]
    title = "Predicted for a {}x{} layer of a large model".format(*SHAPE)
    if any(each.device != "cpu" for each in sections):
        title += "; on a GPU, {}x{} in a CUDA graph".format(*GPU_SHAPE)
    curves.draw(panels, DRAWN, title, path)


def _lines(profile: Profile, section: Section, rows: int) -> curves.Lines:
    problem, pricing = _setting(profile, section)
    problem = dataclasses.replace(problem, working_set=LARGE_MODEL, is_frozen=bool(problem.gpu))
    own = [crossover.imagine(problem, pricing, each) for each in DRAWN]
    everything = list(BACKENDS.values())
    kinds: dict[str, tuple[list[Estimator], Sequence[Backend]]] = {
        curves.OURS: (own, everything),
        curves.BEST_DENSE: (own, crossover.DENSE_BACKENDS),
        curves.STOCK: (own, [DENSE]),
        curves.TORCH_CSR: (own, [TORCH_CSR]),
    }
    if problem.dtype in quantized.DTYPES:
        rounded = dataclasses.replace(problem, format=INT8)
        prices = price(profile, section.device, INT8.name, section.threads)
        in_int8 = [crossover.imagine(rounded, prices, each) for each in DRAWN]
        kinds[curves.OURS_INT8] = in_int8, planner.allowed(rounded, None)
        kinds[curves.DENSE_INT8] = in_int8, dense_int8(rounded)
    lines, best = {}, crossover.best_dense(own[0], rows)
    for label, (estimators, backends) in kinds.items():
        times = [crossover.fastest(each, backends, rows) for each in estimators]
        if all(times):
            lines[label] = [best / time[0] for time in times if time]
    return lines
