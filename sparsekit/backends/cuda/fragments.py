"""2:4 weights and dense int8, in the tensor cores' order. `kernels.gpu.fragments` has that."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ...kernels.cpu.frame.blocks import ceil_div, round_up
from ...weights.formats import INT8
from ..contract import NEEDS_2_4, Problem, Run, Work, per_problem
from . import trial
from .launching import ALIGNED, POINTERS, Variant
from .semi_structured import ALIGNMENT, padded
from .triton_base import PITCH, TritonBackend, TritonLayout, TritonWeight, bands, is_nonzero

TILE = 32  # the side of a warp's tile
WARPS = 4
REGISTERS = 128  # left to itself, ptxas saves registers by putting off loads
MOST_PADDING = 1 / 32
TILE_ROWS = 8, 16, 32  # of x, for each of which there is a variant


class Settings(NamedTuple):
    tiles: int  # in a step
    stages: tuple[int, ...]  # steps that are being loaded at once, for each of TILE_ROWS
    is_int8: bool


def tile_rows(rows: int) -> int:
    return next((each for each in TILE_ROWS if rows <= each), TILE_ROWS[-1])


class FragmentsLayout(TritonLayout):
    settings_type = Settings
    trial_rows = 1, 8, 13, 45

    def __init__(self, has_pairs: bool) -> None:
        self.has_pairs, self.is_dense = has_pairs, not has_pairs
        self.name = "2_4" if has_pairs else "int8_dense"
        self.formats = self.formats if has_pairs else (INT8,)

    @per_problem
    def settings(self, problem: Problem) -> Settings:
        """Long steps, unless they would pad the weight much. All the figures are an H100's.

        A multiprocessor with few blocks needs more loads under way. At 32 rows, those are held to
        the 99 KB of shared memory that every card has.
        """
        (n_out, n_in), is_int8 = problem.structure.shape, problem.format.is_quantized
        longer = (16, 8) if self.has_pairs and is_int8 else (8,)
        tiles = next((n for n in longer if -n_in % (n * TILE) <= MOST_PADDING * n_in), WARPS)
        ahead = 32 if n_out <= 2 * TILE * problem.processors else 16  # tiles
        stages = (min(max(min(ahead, most) // tiles, 2), 7) + 1 for most in (32, 32, 24))
        return Settings(tiles, tuple(stages), is_int8)

    def multiplies(self, dtype: torch.dtype) -> bool:
        return dtype.itemsize == 2

    def refusal(self, problem: Problem) -> str | None:
        return NEEDS_2_4 if self.has_pairs and not problem.structure.is_2_4 else None

    def nbytes(self, problem: Problem) -> int:
        n_out, n_in = problem.structure.shape
        weights = n_out * round_up(n_in, self.settings(problem).tiles * TILE)
        size = weights * problem.format.value_bytes
        size = size // 2 + weights // 8 if self.has_pairs else size
        return size + 4 * n_out * problem.format.is_quantized

    def assembled(self, tensors: Sequence[Tensor], metadata: Any, problem: Problem) -> TritonWeight:
        tiles, stages, is_int8 = metadata
        return super().assembled(tensors, (tiles, tuple(stages), is_int8), problem)

    def arrays(self, bits: Tensor, settings: Settings) -> list[Tensor]:
        (n_out, n_in), threads = bits.shape, settings.tiles * TILE
        blocks, steps, each = ceil_div(n_out, TILE), ceil_div(n_in, threads), 16 // bits.itemsize
        loads = (TILE // 2 if self.has_pairs else TILE) // each
        values = bits.new_empty(blocks, steps, loads, threads, each)
        places = bits.new_empty(blocks, steps, threads * self.has_pairs, dtype=torch.int32)
        for rows in bands(bits.shape, TILE):
            own, band = slice(rows.start // TILE, rows.stop // TILE), bits[rows]
            band = F.pad(band, (0, -n_in % threads, 0, -len(band) % TILE))
            tiles = band.reshape(-1, 4, 8, steps, settings.tiles, 4, 8).permute(0, 3, 4, 2, 5, 1, 6)
            groups = tiles.reshape(-1, steps, threads, 8, 4)
            if self.has_pairs:
                groups, places[own] = _pairs(groups)
            values[own] = groups.reshape(-1, steps, threads, loads, each).transpose(2, 3)
        return [values, places]

    def product_variant(self, settings: Settings, dtype: torch.dtype, rows: int) -> Variant:
        pointer, count = POINTERS[dtype], tile_rows(rows)
        first = pointer + ALIGNED, pointer, pointer, "i32", "i32", "i32" + ALIGNED
        stages = settings.stages[TILE_ROWS.index(count)]
        registers = (
            REGISTERS if count < 32 or settings.tiles == WARPS else None
        )  # or it would spill
        constants = count, stages, settings.tiles, self.has_pairs, settings.is_int8
        return Variant(
            "fragments", "product", first + _types(settings), constants, WARPS, registers
        )

    def unpack_variant(self, settings: Settings, dtype: torch.dtype) -> Variant:
        types = POINTERS[dtype] + ALIGNED, "i32" + ALIGNED, *_types(settings)
        constants = settings.tiles, self.has_pairs, settings.is_int8
        return Variant("fragments", "unpack", types, constants, WARPS)

    def unpack_programs(self, stored: TritonWeight) -> int:
        return math.prod(stored.arrays[0].shape[:2])

    def product(self, stored: TritonWeight, leading: tuple[int, ...]) -> Run:
        rows, (n_out, n_in) = math.prod(leading), stored.shape
        variant = self.product_variant(stored.settings, stored.dtype, rows)
        programs, pitch = ceil_div(n_out, TILE) * ceil_div(rows, TILE), round_up(n_in, PITCH)
        multiply, is_ragged = stored.run(variant, programs, leading, pitch), pitch != n_in

        def run(x: Tensor, bias: Tensor | None) -> Tensor:
            if is_ragged or x.data_ptr() % ALIGNMENT:
                x = padded(x.detach(), (*leading, pitch))
            return multiply(x, bias)

        return run

    def trial_mask(self, shape: tuple[int, int]) -> Tensor:
        return trial.mask_2_4(shape) if self.has_pairs else trial.draw(0, 9, shape) > 0


def _types(settings: Settings) -> tuple[str, ...]:
    arrays = "*i8" if settings.is_int8 else "*i32", "*i32", "*fp32"
    return *(each + ALIGNED for each in arrays), "i32", "i32"


def _pairs(groups: Tensor) -> tuple[Tensor, Tensor]:
    """Two values for each group of four, and a word of places for each eight groups."""
    present = is_nonzero(groups)
    value, has = (groups * present).unbind(-1), present.unbind(-1)
    is_turned = (has[0] & has[2]) | (has[1] & has[3])
    first = torch.where(has[0], value[0], torch.where(is_turned, value[3], value[2]))
    second = torch.where(has[1], value[1], torch.where(is_turned, value[2], value[3]))
    bits = has[0].int() | is_turned.int() << 8 | has[1].int() << 16
    shifts = torch.arange(8, dtype=torch.int32, device=groups.device)
    return torch.stack([first, second], -1), (bits << shifts).sum(-1, dtype=torch.int32)


PAIRS, DENSE_CODES = FragmentsLayout(has_pairs=True), FragmentsLayout(has_pairs=False)


class Fragments(TritonBackend):
    """Up to 32 rows of x at a time."""

    def work(self, problem: Problem, rows: int) -> Work:
        (n_out, n_in), count = problem.structure.shape, tile_rows(rows)
        busiest = ceil_div(ceil_div(n_out, TILE) * ceil_div(rows, TILE), problem.processors)
        return {
            "host_call": 1.0,
            "host_padding": float(n_in % PITCH > 0),
            "device_call": 1.0,
            "device_padding": float(n_in % PITCH > 0),
            "device_sums": busiest * count,
            f"depth_{count}_rows": n_in,
            f"tiles_{count}_rows": busiest * n_in / TILE,
            "bytes_from_memory": self.layout.nbytes(problem),
        }
