"""Where kernels run: an instruction set, and the caller's threads."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass

from . import compiler
from .job import words
from .target import Target
from .threads import Threads

# About half a millisecond of packing. On shared cores, waking a team can take longer than that.
BYTES_FOR_A_THREAD = 1 << 20


@dataclass(frozen=True, eq=False)
class Runtime:
    target: Target
    threads: Threads
    thread_count: Callable[[], int]  # asked at every launch

    def run(
        self,
        recipe: compiler.Recipe,
        settings: Sequence[Hashable],
        *arguments: tuple,
        size: int = 0,
    ) -> None:
        """Run a kernel once, on as many threads as its arrays and `size` more bytes are worth.

        `product.bind` is the quick way for repeated calls.
        """
        kernel = compiler.load(recipe, self.target, *settings)
        size += sum(getattr(field, "nbytes", 0) for fields in arguments for field in fields)
        team = self.thread_count()
        parts = max(1, min(team, size // BYTES_FOR_A_THREAD))
        launch = self.threads.launcher(kernel, b"", parts, team)
        launch(b"".join(words(*fields) for fields in arguments))
