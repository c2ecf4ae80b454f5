"""Where kernels run: an instruction set, and the caller's threads."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass

from . import compiler
from .job import words
from .target import Target
from .threads import Threads


@dataclass(frozen=True)
class Runtime:
    target: Target
    threads: Threads
    thread_count: Callable[[], int]  # asked at every launch

    def run(self, recipe: compiler.Recipe, settings: Sequence[Hashable], *arguments: tuple) -> None:
        """Run a kernel once on all threads. `product.bind` is the quick way for repeated calls."""
        kernel = compiler.load(recipe, self.target, *settings)
        count = self.thread_count()
        launch = self.threads.launcher(kernel, b"", count, count)
        launch(b"".join(words(*fields) for fields in arguments))
