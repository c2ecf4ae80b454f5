"""What a caller asks of `convert`, `load` or `explain`, and the options that each layer gets."""

import dataclasses
import weakref
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

from torch import Tensor, nn

from ...errors import InvalidTypeError
from ...files.compact.scaled import Scaling
from ...options import DEFAULT_ROWS, Given, Options, checked
from ..example.observe import Usage
from ..layers import stock
from ..layers.mixins import SparseLayer, options_of
from . import discovery
from .discovery import Globs, Site

Model = TypeVar("Model", bound=nn.Module)
FEWEST_POSITIONS = 256


@dataclass(frozen=True)
class Request:
    """The arguments of `convert`."""

    given: Given = dataclasses.field(default_factory=dict)
    include: tuple[str, ...] | None = None
    exclude: tuple[str, ...] | None = None
    usages: Mapping[str, Usage] | None = None  # what an example showed, by the name of each site
    freezes: bool = False
    generating: frozenset[str] = frozenset()  # the sites that `generate` calls for each token
    input_sizes: Mapping[str, Tensor] = dataclasses.field(default_factory=dict)  # by site

    @classmethod
    def checked(cls, options: Mapping[str, Any], include: Globs, exclude: Globs) -> "Request":
        return cls(
            checked(options),
            discovery.checked_globs("include", include),
            discovery.checked_globs("exclude", exclude),
        )

    @property
    def options(self) -> Options:
        """The options for a layer that has none of its own."""
        return Options().updated(self.given)

    @property
    def is_only_rows(self) -> bool:
        """Whether nothing was given but, perhaps, `rows`."""
        return self.given.keys() <= {"rows"} and self.include is None and self.exclude is None

    def covers(self, name: str) -> bool:
        """Whether `include` and `exclude` leave this module to be converted."""
        return not any(discovery.by_choice([name], self.include, self.exclude))

    def as_code(self, call: str) -> str:
        """`call`, completed by the arguments that were given."""
        globs = {"include": self.include, "exclude": self.exclude}
        given = {**self.given, **{name: each for name, each in globs.items() if each is not None}}
        arguments = [f"{k}={list(v) if isinstance(v, tuple) else v!r}" for k, v in given.items()]
        if self.usages is not None:
            arguments.append("example=batch")
        return ", ".join([call, *arguments]) + ")"

    def for_site(self, site: Site, working_set: int, stored: Scaling | None = None) -> Options:
        """The layer's own options, with those that were given or observed in their place.

        Unless `quantize` is given, a layer takes the format that it was `stored` in.
        """
        options = options_of(site.layer)
        if stored and stock.source(site.layer, "weight").device.type in ("cpu", "cuda", "meta"):
            options = dataclasses.replace(options, quantize=stored.format)
        options = options.updated(self.given)
        usage = self.usages.get(site.name) if self.usages else None
        rows = options.rows if "rows" in self.given or not (usage and usage.rows) else ()
        is_new = "rows" in self.given or not isinstance(site.layer, SparseLayer)
        if site.kind.is_convolution and rows and is_new:
            rows = positions_for(rows)
        rows = tuple(sorted({*rows, *(usage.rows if usage else ())}))
        if options.working_set is not None:
            working_set = options.working_set
        if self.freezes:
            has_rows = "rows" in self.given or (
                options.rows != DEFAULT_ROWS and not options.generates
            )
            generates = site.name in self.generating and not has_rows
            rows = tuple(sorted({1, *rows})) if generates else rows
            options = dataclasses.replace(
                options, frozen=True, generates=generates, keep_pattern=False
            )
        return dataclasses.replace(options, rows=rows, working_set=working_set)

    def refusal_for(self, site: Site, options: Options) -> str | None:
        """Why a layer is not to be converted now, whatever its plan would be."""
        if refusal := site.refusal_with(options):
            return refusal
        if stock.source(site.layer, "weight").is_meta:
            return "its weight is on the meta device"
        usage = self.usages.get(site.name) if self.usages else None
        return usage.refusal if usage and not isinstance(site.layer, SparseLayer) else None


def positions_for(rows: Iterable[int]) -> tuple[int, ...]:
    """What a convolution is planned for. Even one small image has many positions."""
    return tuple(max(count, FEWEST_POSITIONS) for count in rows)


last_request: "weakref.WeakKeyDictionary[nn.Module, Request]" = weakref.WeakKeyDictionary()
"""For each converted model, so that `explain` can say why layers were left."""


def check_model(function: str, model: Any) -> None:
    if not isinstance(model, nn.Module):
        raise InvalidTypeError(f"{function} got a {type(model).__name__}; pass a torch.nn.Module")
