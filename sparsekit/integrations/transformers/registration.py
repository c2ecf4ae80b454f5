"""Register the quantizer with transformers as soon as that is imported."""

import contextlib
import importlib

from ...host.imports import when_imported


def _register() -> None:
    with contextlib.suppress(ImportError):  # an old transformers, which must go on working
        importlib.import_module(".quantizer", __package__)


def register_when_imported() -> None:
    when_imported("transformers.quantizers.auto", _register)
