"""Any pattern, as values and 4-bit gaps between their columns. `kernels.gpu.gaps` has the order."""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ...kernels.cpu.frame.blocks import ceil_div
from ..contract import Problem, Run, Work, per_problem
from . import trial
from .launching import ALIGNED, POINTERS, Variant
from .triton_base import TritonBackend, TritonLayout, TritonWeight, bands, is_nonzero

STEP = 8  # slots
THREADS = 2048  # the most that a multiprocessor holds
REGISTERS = 32  # with more, a multiprocessor holds fewer threads. One row needs no more.
LONGEST_GAP = 15  # a zero is stored to bridge a longer one
FEWEST_SHARES, MOST_SHARES = 8, 128
EXCESS = 1.8  # how many standard deviations a block's longest row is above the mean


class Settings(NamedTuple):
    height: int  # weight rows in a block
    shares: int  # threads for each row
    is_int8: bool
    is_wide: bool  # its columns need more than 16 bits, or its offsets more than 32


class GapsLayout(TritonLayout):
    name = "gaps"
    settings_type = Settings
    trial_rows = 1, 2, 5
    needs_zeros = True

    @per_problem
    def settings(self, problem: Problem) -> Settings:
        """As many threads as the GPU holds at once, unless each would have too little to do.

        On an H100, this is within 4% of the best settings for each of 55 weights.
        """
        (n_out, n_in), steps = problem.structure.shape, self.steps(problem)
        room, shares = problem.processors * THREADS / max(n_out, 1), FEWEST_SHARES
        while shares < MOST_SHARES and 2 * shares <= room:
            if steps < (shares if 4 * shares <= room else 4 * shares):
                break
            shares *= 2
        is_short = room >= MOST_SHARES and shares >= 64
        is_tall = shares == FEWEST_SHARES or (room < 32 and not problem.format.is_quantized)
        height = 8 if is_short else 32 if is_tall else 16
        is_wide = n_in > 1 << 16 or (n_out + height) * (n_in + STEP) > 1 << 32
        return Settings(height, shares, problem.format.is_quantized, is_wide)

    @per_problem
    def steps(self, problem: Problem) -> float:
        """About how many steps a block has, which is as many as its longest row needs."""
        structure, n_in = problem.structure, problem.structure.shape[1]
        if structure.nnz == 0:
            return 0.0
        mean = n_in * structure.density / (1 - structure.sparsity**LONGEST_GAP)
        deviation = math.sqrt(mean * structure.sparsity)
        # Where rows differ by more than chance, most blocks have one that is nearly the fullest.
        fullest = n_in * structure.density * structure.row_imbalance
        longest = max(mean + EXCESS * deviation, 0.95 * fullest - EXCESS * deviation)
        return min(longest + STEP / 2, n_in / 2 if structure.is_2_4 else n_in) / STEP

    def nbytes(self, problem: Problem) -> int:
        settings = self.settings(problem)
        slots = self.steps(problem) * STEP * (problem.format.value_bytes + 0.5)
        tables = settings.shares * (4 if settings.is_wide else 2) + 4 * settings.is_int8
        return round(problem.structure.shape[0] * (slots + tables))

    def arrays(self, bits: Tensor, settings: Settings) -> list[Tensor]:
        height, parts = settings.height, list(bands(bits.shape, settings.height))
        counts = torch.cat([_slots(bits[rows], height)[1].sum(1) for rows in parts])
        steps = (counts.view(-1, height).amax(1) + STEP - 1) // STEP
        first = F.pad(steps.cumsum(0), (1, 0))
        bounds = first.tolist()
        values = first.new_empty(bounds[-1], bits.itemsize, height)
        gaps = first.new_empty(bounds[-1], height, dtype=torch.int32)
        starts = gaps.new_zeros(len(steps), settings.shares, height)
        for rows in parts:
            blocks = slice(rows.start // height, min(rows.stop // height, len(steps)))
            if (begin := bounds[blocks.start]) < (end := bounds[blocks.stop]):
                found = _packed(bits[rows], steps[blocks], settings)
                values[begin:end], gaps[begin:end], starts[blocks] = found
        tables = (first, starts) if settings.is_wide else (first.int(), starts.short())
        return [values, gaps, *tables]

    def product_variant(self, settings: Settings, dtype: torch.dtype, rows: int) -> Variant:
        height, shares, is_int8, _ = settings
        types = *[POINTERS[dtype]] * 3, "i32", "i32", *_types(settings)
        constants = min(rows, 2), height, shares, is_int8
        registers = REGISTERS if rows > 1 and not is_int8 else None  # int8 would spill
        return Variant("gaps", "product", types, constants, height * shares // 32, registers)

    def unpack_variant(self, settings: Settings, dtype: torch.dtype) -> Variant:
        types = POINTERS[dtype] + ALIGNED, "i32" + ALIGNED, *_types(settings)
        return Variant("gaps", "unpack", types, settings[:3], 4)

    def unpack_programs(self, stored: TritonWeight) -> int:
        return ceil_div(stored.shape[0], stored.settings.height) * stored.settings.shares

    def product(self, stored: TritonWeight, leading: tuple[int, ...]) -> Run:
        rows, n_out = math.prod(leading), stored.shape[0]
        programs = ceil_div(n_out, stored.settings.height) * ceil_div(rows, 2)
        variant = self.product_variant(stored.settings, stored.dtype, rows)
        return stored.run(variant, programs, leading)

    def trial_mask(self, shape: tuple[int, int]) -> Tensor:
        return trial.uneven_mask(shape)


def _types(settings: Settings) -> tuple[str, ...]:
    arrays = "*i64", "*i32", *(("*i64", "*i32") if settings.is_wide else ("*i32", "*u16")), "*fp32"
    return *(each + ALIGNED for each in arrays), "i32", "i32"


def _slots(bits: Tensor, height: int) -> tuple[Tensor, Tensor]:
    """Some rows, filled out to whole blocks; and which of their values get a slot."""
    bits = F.pad(bits, (0, 0, 0, -len(bits) % height))
    present = is_nonzero(bits)
    columns = torch.arange(bits.shape[1], dtype=torch.int32, device=bits.device)
    latest = (columns * present).cummax(1).values
    since = columns - latest
    bridges = (since > 0) & (since % LONGEST_GAP == 0) & (columns < latest[:, -1:])
    return bits * present, present | bridges


def _packed(bits: Tensor, steps: Tensor, settings: Settings) -> tuple[Tensor, Tensor, Tensor]:
    """The values, gaps and starts of the blocks that these rows make."""
    height, shares, device = settings.height, settings.shares, bits.device
    bits, kept = _slots(bits, height)
    most = int(steps.max())
    # Slot 0 stands before the row. Values that get no slot are all written there, as zeros.
    slots = kept.cumsum(1).mul_(kept)
    columns = torch.arange(bits.shape[1], dtype=torch.int32, device=device) * kept
    columns = columns.new_zeros(len(bits), most * STEP + 1).scatter_(1, slots, columns)
    columns = columns.cummax(1).values
    values = bits.new_zeros(columns.shape).scatter_(1, slots, bits)[:, 1:].flatten().clone()
    del slots, kept
    words = (values.view(torch.uint8) ^ 128 if settings.is_int8 else values).view(torch.int64)
    shifts = 4 * torch.arange(STEP, dtype=torch.int32, device=device)
    gaps = (columns.diff().view(-1, STEP) << shifts).sum(1, dtype=torch.int32)
    live = torch.arange(most, device=device) < steps[:, None]
    firsts = STEP * ((steps + shares - 1) // shares)[:, None] * torch.arange(shares, device=device)
    firsts = firsts.clamp(max=most * STEP)[:, None].expand(-1, height, -1)
    return (
        words.view(len(steps), height, most, -1).permute(0, 2, 3, 1)[live],
        gaps.view(len(steps), height, most).transpose(1, 2)[live],
        columns.view(len(steps), height, -1).gather(2, firsts).transpose(1, 2),
    )


def _lines(problem: Problem, height: int) -> float:
    """About how many cache lines of x one load of a warp touches, as its rows drift apart."""
    structure = problem.structure
    density = max(structure.density, 1 / LONGEST_GAP)
    drift = 0.0 if structure.pattern == "2:4" else math.sqrt(structure.shape[1] * (1 / density - 1))
    return min(1 + drift / 24, height) * 32 / height


GAPS = GapsLayout()


class Gaps(TritonBackend):
    """Two rows of x at a time, so it suits one or two."""

    def work(self, problem: Problem, rows: int) -> Work:
        (height, shares, *_), steps = self.layout.settings(problem), GAPS.steps(problem)
        programs = ceil_div(problem.structure.shape[0], height) * ceil_div(rows, 2)
        busiest = ceil_div(programs, problem.processors)
        waves = max(busiest * height * shares / THREADS, 1)
        kind = "one_row" if rows == 1 else "two_rows"
        return {
            "host_call": 1.0,
            "device_call": 1.0,
            f"device_trips_{kind}": waves * math.ceil(steps / shares),
            f"device_threads_{kind}": busiest * height * shares,
            f"steps_{kind}": busiest * height * steps,
            f"lines_{kind}": busiest * height * steps * _lines(problem, height),
            "bytes_from_memory": self.layout.nbytes(problem),
        }
