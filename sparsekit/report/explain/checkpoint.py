"""The facts about a file: what its layers would gain, found by reading one weight at a time."""

import copy
import dataclasses
import math
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from ...backends.contract import Problem
from ...backends.convolution import Convolution
from ...backends.registry import CPU, DENSE
from ...backends.source import Source
from ...errors import naming_lack_of_memory
from ...files import folders, roles
from ...files.archive import Archive
from ...files.conventions import as_patterns
from ...files.reading import opened
from ...files.roles import Role
from ...host import pages
from ...host.progress import progress
from ...nn.convert import discovery
from ...nn.convert.decide import naming, refusal_by_plan, unfit_backend
from ...nn.convert.request import Request, positions_for
from ...nn.tensor.storage import matrix_for
from ...options import Options, Use
from ...planning import planner
from ...planning.analysis import estimator_for
from ...planning.estimator import Estimator
from ...planning.measuring import measured
from ...planning.planner import Selection
from ...planning.probes import first_use
from ...weights import synthetic
from ...weights.filters import Filter, matrix_shape
from ...weights.formats import FORMATS
from ...weights.formats.quantized import check_supported, quantized, unless_erasing
from ...weights.matrix import FLOATS, Matrix, SparseMatrix, as_matrix, format_of
from ...weights.spread import spread_of
from ...weights.structure import Structure, imagined, survey
from .. import text
from . import classify, layers
from . import matrix as matrix_report
from .mistakes import Mistakes


@dataclass(frozen=True)
class Supposing:
    """How the model would differ from the file."""

    dtype: torch.dtype | None = None
    device: torch.device = CPU
    sparsity: float | str | None = None  # a share of zeros, or "2:4"


def facts(path: str | os.PathLike[str], request: Request, supposing: Supposing) -> dict[str, Any]:
    with opened(path) as as_stored, naming_lack_of_memory():
        archive, found, left_out, is_guessed = classify.sort_out(as_patterns(as_stored))
        names = [each.name for each in found]
        discovery.warn_of_idle_globs([*(request.include or ()), *(request.exclude or ())], names)
        reading = _Reading(archive, request, supposing)
        described = []
        for role in progress(found, "reading"):
            described.append(reading.layer(role))
            pages.release_freed_memory()
    notes = [*archive.skipped, *archive.notes]
    notes += [
        layers.untying(role.name)
        for role, layer in zip(found, described, strict=True)
        if role.is_tied_to_a_table and layer.is_to_be_rounded
    ]
    if not (archive.config or request.options.quantize) and (table := roles.lacks_a_head(archive)):
        notes.append(
            f"If an output layer is tied to {table!r}, it stays dense, and the gain is likely "
            "smaller. With the model's config.json beside the file, that would be counted."
        )
    supposed = {}
    if supposing.sparsity is not None:
        to = "2:4" if supposing.sparsity == "2:4" else f"{supposing.sparsity * 100:g}% zeros"
        notes.insert(
            0, f"This supposes that they are pruned to {to}, and says nothing of accuracy."
        )
        supposed = {"supposed_pruning": to, "pruning_code": layers.pruning_code(supposing.sparsity)}
    elif found:
        notes += reading.mistakes.notes()
    call, then = _call(archive, path, _moving(archive, supposing))
    summary = layers.summary(described, request.options.rows, left_out, request, call)
    summary |= {name: summary[name] + then for name in ("code", "int8_code")}
    summary |= {"notes": notes, "from_names": is_guessed} | supposed
    if "model_type" in archive.config and not supposed:
        is_file = Path(path).expanduser().is_file()
        source = text.shell_word(os.fspath(Path(path).parent if is_file else path))
        summary["pruning_code"] = f"sparsekit prune {source} pruned --text my.txt --sparsity 0.5"
    if len(archive.items) == 1:  # a lone weight is no model
        del summary["whole_model"]
    return summary | ({"matmul": reading.matmul} if reading.matmul else {})


def _moving(archive: Archive, supposing: Supposing) -> dict[str, str]:
    """In code, the device and the dtype that were supposed, where they differ from the file's."""
    moving = {} if supposing.device == CPU else {"device": repr(str(supposing.device))}
    stored = {item.dtype for item in archive.items.values() if item.dtype in FLOATS}
    is_cast = supposing.dtype is not None and stored != {supposing.dtype}
    return moving | ({"dtype": str(supposing.dtype)} if is_cast else {})


def _call(
    archive: Archive, path: str | os.PathLike[str], moving: dict[str, str]
) -> tuple[str, str]:
    """The start of the call that gets what the report promises, and any code after it."""
    if archive.kind in ("matrix", "pattern"):
        return "packed = sparsekit.prepare(weight", ""
    if archive.kind != "compact":
        return f"model = sparsekit.convert(model{_to(*moving.values())}", ""
    is_file = Path(path).expanduser().is_file()
    if "model_type" in archive.config and not is_file:
        names = {"device": "device_map", "dtype": "dtype"}
        given = "".join(f", {names[name]}={code}" for name, code in moving.items())
        return f"model = sparsekit.from_pretrained({os.fspath(path)!r}{given}", ""
    file = os.fspath(path) if is_file else str(folders.entry_point(archive.folder or Path(path)))
    # `load` keeps the model's device and the file's dtypes, so a cast must follow it.
    loading = f"model = sparsekit.load(model{_to(moving.get('device'))}, {file!r}"
    return loading, _to(moving.get("dtype"))


def _to(*arguments: str | None) -> str:
    given = ", ".join(filter(None, arguments))
    return given and f".to({given})"


class _Reading:
    def __init__(self, archive: Archive, request: Request, supposing: Supposing) -> None:
        self.archive, self.request, self.supposing = archive, request, supposing
        self.mistakes = Mistakes(archive)
        self.timings: dict[Any, Any] = {}  # like layers share them
        self.matmul: dict[str, Any] | None = None  # the facts about a lone sparse matrix
        own = [item for key, item in archive.items.items() if key not in archive.ties]
        size = sum(math.prod(item.shape) * self.dtype(item.dtype).itemsize for item in own)
        working_set = request.options.working_set
        if working_set is None:
            working_set = size if len(own) > 1 else 0
        self.options = dataclasses.replace(request.options, working_set=working_set)

    def dtype(self, stored: torch.dtype) -> torch.dtype:
        return self.supposing.dtype or (stored if stored in FLOATS else torch.float32)

    def layer(self, role: Role) -> layers.Layer:
        named = layers.Layer(
            role.name,
            role.uses,
            "left",
            role.refusal,
            is_convolution=bool(role.stride),
            share=role.share,
            is_output=role.is_output,
        )
        if not role.key:
            return named
        item, request, options = self.archive.items[role.key], self.request, self.options
        rows = positions_for(options.rows) if role.stride else options.rows
        options = dataclasses.replace(options, rows=tuple(sorted(set(rows))))
        if item.scaled and "quantize" not in request.given:
            options = dataclasses.replace(options, quantize=item.scaled.format)  # as `load` does
        by_choice = next(discovery.by_choice([role.name], request.include, request.exclude), None)
        is_untied = role.is_tied_to_a_table and options.quantize
        refusal = by_choice or (None if is_untied else role.refusal)
        if role.stride and self.supposing.device != CPU:
            refusal = refusal or discovery.CPU_ONLY
        if options.quantize and not (refusal or item.scaled or self._is_supposed(role)):
            with naming(role.name):
                values = self._matrix(role, self.dtype(item.dtype))
                refusal = unless_erasing(values, options.quantize)[1]
        is_free = not (refusal or role.is_tied_to_a_table)
        named = dataclasses.replace(named, could_use_zeros=is_free)
        problem, matrix = self._problem(role, options, is_left=refusal is not None)
        first_use.probe_for(problem, options)
        first_use.probe_floats(problem, options)
        estimator, refusal = estimator_for(problem), refusal or unfit_backend(problem, options)
        if role.is_tied_to_a_table and not by_choice and discovery.allow_in_place(options):
            selection = planner.select_in_place(estimator, options)
            refusal = refusal if selection.backends == (DENSE,) else None
        elif not refusal:
            with naming(role.name):
                if options.measure:
                    estimator = self._measured(estimator, matrix, options)
                selection = planner.select(estimator, options)
            refusal = refusal_by_plan(estimator, selection, options)
        if refusal:
            options = Options(options.rows)
            selection = Selection((DENSE.layout,), (DENSE,), problem.dense_bytes)
            if problem.quantize:
                floats = dataclasses.replace(problem, format=format_of(problem.dtype))
                estimator = estimator_for(floats)
        if problem.is_matrix:
            self.matmul = matrix_report.facts(estimator, selection, options, options.rows)
        status = "left" if refusal else "to convert"
        named = dataclasses.replace(named, status=status, reason=refusal)
        return named.planned(estimator, selection, options, rows)

    def _is_supposed(self, role: Role) -> bool:
        """Whether the layer is supposed to be pruned, as `prune` would do it."""
        is_spared = role.is_tied_to_a_table or role.is_output
        return self.supposing.sparsity is not None and not is_spared

    def _problem(
        self, role: Role, options: Options, is_left: bool
    ) -> tuple[Problem, Matrix | None]:
        """A layer's problem, and its matrix if that had to be read."""
        item, place = self.archive.items[role.key], self.supposing.device
        shape: Any = item.shape[::-1] if role.transposed else matrix_shape(item.shape)
        dtype, matrix = self.dtype(item.dtype), None
        format = FORMATS[options.quantize] if options.quantize and not is_left else None
        if format:
            check_supported(format.name, dtype, place)
        if is_left:  # its zeros would change nothing, and it is often the largest of all
            structure = imagined(shape, 0)
        elif self._is_supposed(role):
            structure = self._as_pruned(role, shape)
        else:
            matrix, structure = self._read(role, dtype, format.name if format else None)
        problem = Problem.here(structure, dtype, place, options.working_set or 0, format)
        if role.stride:
            operation = Convolution(Filter(item.shape[2:], role.stride))
            problem = dataclasses.replace(problem, operation=operation)
        if matrix is not None:
            arrived_sparse = isinstance(matrix, SparseMatrix) and not item.entries
            is_matrix = arrived_sparse and len(self.archive.items) == 1
            problem = dataclasses.replace(problem, spread=spread_of(matrix), is_matrix=is_matrix)
        return problem, matrix

    def _read(
        self, role: Role, dtype: torch.dtype, quantize: str | None
    ) -> tuple[Matrix, Structure]:
        matrix = self._matrix(role, dtype)
        structure = survey(matrix)
        self.mistakes.look_at(role.key, matrix, structure)
        if quantize is None:
            return matrix, structure
        with naming(role.name):
            matrix = quantized(matrix, quantize)
        return matrix, survey(matrix)

    def _matrix(self, role: Role, dtype: torch.dtype) -> Matrix:
        """A layer's weight as (out, in), in no larger a form than the file has it, if it can be."""
        item = self.archive.items[role.key]
        is_as_stored = not (role.stride or role.transposed or item.scaled) and dtype is item.dtype
        if is_as_stored and item.matrix and (matrix := item.matrix()):
            return matrix
        weight = item.smallest().to(dtype)
        if role.stride:
            return matrix_for(weight.to_dense(), Use(stride=role.stride))
        return as_matrix(weight.t() if role.transposed else weight)

    def _as_pruned(self, role: Role, shape: tuple[int, int]) -> Structure:
        """It keeps any more zeros that it has. 2:4 needs a width that allows it."""
        sparsity, stored = self.supposing.sparsity, self.archive.items[role.key].dtype
        nonzeros = self._matrix(
            role, stored if stored in FLOATS else torch.float32
        ).row_counts.sum()
        own = 1 - int(nonzeros) / max(math.prod(shape), 1)
        if isinstance(sparsity, float):
            return imagined(shape, max(sparsity, own))
        return imagined(shape, max(0.5, own), shape[1] % 4 == 0)

    def _measured(self, estimator: Estimator, matrix: Matrix | None, options: Options) -> Estimator:
        problem = estimator.problem
        structure = problem.structure
        able = tuple(planner.candidates(problem, options.backend))
        fullness = round(math.log(structure.nnz + 1) * 20)
        key = structure.shape, problem.filter, problem.dtype, fullness, able
        is_its_own = matrix is not None and key not in self.timings
        if key not in self.timings:
            if matrix is None:
                pattern = "2:4" if structure.is_2_4 else "unstructured"
                made = synthetic.pruned(structure.shape, structure.sparsity, pattern)
                matrix = quantized(as_matrix(made.to(problem.dtype)), problem.quantize)
            if problem.device != CPU:
                matrix = _moved(matrix, problem.device, problem.quantize)
            self.timings[key] = measured(Source(matrix), estimator, options).known
        known = {
            case: time if is_its_own or time.basis != "measured" else time._replace(basis="similar")
            for case, time in self.timings[key].items()
        }
        return dataclasses.replace(estimator, known=known)


def _moved(matrix: Matrix, device: torch.device, quantize: str | None) -> Matrix:
    if not isinstance(matrix, SparseMatrix):
        return quantized(as_matrix(matrix.to_dense().to(device)), quantize)
    moved = copy.copy(matrix)  # its arrays stay on the host until it is packed
    moved.device = device
    return moved
