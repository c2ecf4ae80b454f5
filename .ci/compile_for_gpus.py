"""Compile every variant of the Triton kernels for four kinds of GPU, on a machine that has none.

For 9.0 it also reads the products' machine code. Triton's choice of layouts can change with any
edit or version, and costs speed in ways that no test of results would show.
"""

import collections
import dataclasses
import itertools
import multiprocessing
import re
import subprocess
import sys
import tempfile

import torch
import triton

from sparsekit.backends.contract import Problem
from sparsekit.backends.cuda import csr, fragments, gaps, launching
from sparsekit.backends.registry import CPU
from sparsekit.host.devices import Gpu
from sparsekit.weights.formats import INT8
from sparsekit.weights.structure import imagined

CAPABILITIES = (8, 0), (8, 9), (9, 0), (10, 0)
SHARED_MEMORY = 99 << 10  # bytes for a block, on the cards that have the least
# Instructions in the inner loop at the fewest rows, in the first kernels that were timed on an
# H100: for one step of gaps, and for one tile of fragments. The keys are (has_pairs, is_int8).
GAPS_LOOP, FRAGMENTS_LOOPS = 104, {(True, False): 140, (True, True): 156, (False, True): 130}
SLACK = 1.15


def every_variant():
    """All that the launch settings give, over weights of every size."""
    card = Gpu("any", (9, 0), 0, "CUDA", "linux", False)
    sides = [round(1.3**power) for power in range(1, 46)]
    layouts, settings = (gaps.GAPS, fragments.PAIRS, fragments.DENSE_CODES), set()
    for shape, sparsity, is_int8 in itertools.product(
        itertools.product(sides, sides), (0.0, 0.99), (False, True)
    ):
        problem = Problem.here(imagined(shape, sparsity), torch.float16, CPU, 0, is_int8 and INT8)
        problem = dataclasses.replace(problem, gpu=card)
        settings |= {(n, n.settings(problem)) for n in layouts if problem.format in n.formats}
    found = {variant for columns in range(1, 140) for variant in csr.variants(columns)}
    for layout, own in settings:
        for dtype in (torch.bfloat16, torch.float16, *[torch.float32] * own.is_int8):
            found.update(layout.variants(own, dtype))
    return sorted(found, key=repr)


def faults(job):
    variant, capability = job
    compiled = launching.compile_for(variant, capability)
    found = []
    if compiled.metadata.shared > SHARED_MEMORY:
        found.append(f"it takes {compiled.metadata.shared} bytes of shared memory")
    if capability == (9, 0) and variant.function == "product" and variant.module != "csr":
        found += code_faults(variant, compiled)
    return [f"{variant}, for {capability}: {fault}" for fault in found]


def code_faults(variant, compiled):
    with tempfile.NamedTemporaryFile() as file:
        file.write(compiled.asm["cubin"])
        file.flush()
        tool = triton.knobs.nvidia.cuobjdump.path
        command = [tool, "-res-usage", "-sass", file.name]
        usage = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    code = re.findall(r"/\*([0-9a-f]{4})\*/ +(?:@!?U?P\w+ )?([A-Z0-9]+)[^;]*?(0x\w+)? ?;", usage)
    jumps = [(int(to, 16), int(at, 16)) for at, name, to in code if name == "BRA"]
    start, end = max(jumps, key=lambda jump: jump[1] - jump[0])
    counts = collections.Counter(name for at, name, _ in code if start <= int(at, 16) <= end)
    assert counts["FFMA"] or counts["HMMA"], "the inner loop was not found"
    if "STACK:0 " not in usage:
        yield "it spills registers"
    if counts["SHFL"] or counts["STS"]:
        yield "its loop moves data between threads"
    rows, *_, tiles, has_pairs, is_int8 = variant.constants
    if variant.module == "fragments":
        limit = FRAGMENTS_LOOPS[has_pairs, is_int8] * tiles / fragments.WARPS
    else:
        limit = GAPS_LOOP
    if rows in (1, 8) and counts.total() > SLACK * limit:
        yield f"its loop has {counts.total()} instructions, and should have about {limit:.0f}"


def main():
    jobs = list(itertools.product(every_variant(), CAPABILITIES))
    with multiprocessing.get_context("spawn").Pool() as pool:
        found = [fault for own in pool.imap_unordered(faults, jobs) for fault in own]
    print(*found, f"{len(jobs)} compilations, {len(found)} faults", sep="\n")
    sys.exit(bool(found))


if __name__ == "__main__":
    main()
