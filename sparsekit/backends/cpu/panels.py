"""The numba kernels that multiply panels, which they can also read straight from an image."""

from torch import Tensor

from ...kernels.cpu.frame import product
from ...kernels.cpu.frame.blocks import ceil_div, round_up
from ...kernels.cpu.frame.panels import TALLEST_BLOCK, grain
from ...kernels.cpu.images.geometry import Geometry
from ...kernels.cpu.images.product import tiling_for_images
from ...kernels.cpu.jit import compiler
from ...kernels.cpu.simd.floats import Simd
from ...weights.memory import fresh
from ..contract import Problem, Run, Work
from ..convolution import bind_unfolded, image_maker, moving_work
from ..counting import beyond, traffic
from ..fusion import Fusion
from ..source import runtime
from ..transposing import transpose_matrices
from .arrays import Arrays, simd_for
from .numba_base import NumbaBackend, launch, past_whole_vectors, threads_worth

# What gathering one vector of a line costs, counted in products, at strides of 1, 2 and more.
# Measured on Zen 4.
GATHERING = (4.0, 10.0, 40.0)
COUPLED = 0.62  # of the time that an entry takes by itself. Measured on Zen 5.


class PanelBackend(NumbaBackend):
    def panel_simd(self, problem: Problem) -> Simd:
        return simd_for(problem)

    def panel_operations(
        self, problem: Problem, rows: int, batches: int, depth: int, entries: float, steps: float
    ) -> Work:
        """`panel_operations`, but entries that are taken in couples count for less."""
        simd = self.panel_simd(problem)
        if simd.couples_any_columns and rows > simd.lanes:
            rows, depth, entries = round_up(rows, grain(simd)), depth // 2, entries * COUPLED
        return panel_operations(problem, rows, batches, depth, entries, steps)

    def past_whole_panels(self, problem: Problem, rows: int, most: int) -> int:
        """The rows that are left after a panel with no padding, if they are `most` or fewer."""
        simd = self.panel_simd(problem)
        return past_whole_vectors(rows, grain(simd) if rows > grain(simd) else simd.lanes, most)

    def convolution_work(self, problem: Problem, rows: int) -> list[tuple[str, Work]]:
        assert problem.filter is not None
        filter, (n_out, n_in) = problem.filter, problem.structure.shape
        if filter.is_pointwise and filter.is_channels_last:
            return self.priced_work(problem, rows)
        batches = self.tiling(problem).batches(rows)
        operations = self.operations(problem, rows, batches)
        blocks = max(ceil_div(n_out, TALLEST_BLOCK), product.even_blocks(batches, problem.threads))
        lines = n_in * ceil_div(rows, simd_for(problem).lanes) * blocks
        operations["products"] = operations.get("products", 0) + operations.pop("thin_products", 0)
        operations["products"] += lines * GATHERING[min(filter.stride[-1], len(GATHERING)) - 1]
        for kind in ("lines", "lines_from_l3", "transposes"):  # no whole panel is ever made
            del operations[kind]
        parts = threads_worth(problem, operations, batches)
        work = {kind: count / parts for kind, count in operations.items()}
        work |= {"inputs": problem.pixels(rows) / parts, "outputs": rows * n_out / parts}
        work |= {"call": 1.0, "launch": 1 if parts > 1 else 0}
        own = [(self.name, work | traffic(problem, self.layout.nbytes(problem), parts, batches))]
        return own + moving_work(problem, [problem.pixels(rows)] if filter.is_channels_last else [])

    def bind_convolution(self, stored: Arrays, problem: Problem, image: Geometry) -> Run:
        if image.is_pointwise and (image.is_channels_last or image.plane == 1):
            return bind_unfolded(self, stored, problem, image)
        simd, weight, rows = self.panel_simd(problem), stored.fields, image.positions
        tiling = tiling_for_images(simd, self.tiling(problem), weight)
        batches = tiling.batches(rows)
        parts = threads_worth(problem, self.operations(problem, rows, batches), batches)
        job = product.job_for(runtime(), simd.precision, tiling, weight, rows, 0, parts)
        multiply = product.bind(runtime(), job, image)
        empty, by_pixels = image_maker(problem, image), (image.images, image.plane, image.channels)

        def run(x: Tensor, bias: Tensor | None, fusion: Fusion | None = None) -> Tensor:
            if image.is_channels_last:
                planes = fresh(x.shape, x.dtype)
                transpose_matrices(x, by_pixels, planes.data_ptr())
                x = planes
            y = empty()
            launch(multiply, x, y, bias, fusion)
            return y

        return run

    def load(self, problem: Problem) -> None:
        if problem.filter is None or problem.filter.taps == 1:
            super().load(problem)
        if problem.filter is not None:
            tiling, precision = self.tiling(problem), simd_for(problem).precision
            compiler.load(tiling.recipe, runtime().target, precision, *tiling.settings, True)


def panel_operations(
    problem: Problem, rows: int, panels: int, depth: int, entries: float, row_steps: float
) -> Work:
    """Count a many-row kernel's work.

    `row_steps` is the number of pairs of a weight row and a step that the kernel visits.
    """
    simd, caches = simd_for(problem), problem.cpu.caches
    vectors = ceil_div(rows, simd.lanes)
    line = vectors / panels * simd.target.vector_bytes
    n_out, n_in = problem.structure.shape
    return {
        "entries": entries * panels,
        "products": entries * vectors,
        "products_from_l2": entries * vectors * beyond(min(depth, n_in) * line, caches.l1),
        "products_from_l3": entries * vectors * beyond(min(depth, n_in) * line, caches.l2),
        "row_steps": row_steps * panels,
        "sums": row_steps * vectors,
        "lines": n_in * vectors * ceil_div(n_out, 256),
        "lines_from_l3": n_in * vectors * ceil_div(n_out, 256) * beyond(n_in * line, caches.l2),
        "transposes": (n_in + n_out) * vectors,
    }
