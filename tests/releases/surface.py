"""What a program can rely on: names, signatures, flags and JSON keys."""

import argparse
import contextlib
import dataclasses
import inspect
import io
import json
from unittest import mock

import torch

import sparsekit as sk
from sparsekit.cli.main import main

from . import subjects

ATTRIBUTES = {
    "PackedWeight": ["shape", "dtype", "device", "structure", "nbytes", "plan", "to_dense"],
    "SparseLinear": ["from_linear", "to_linear", "plan", "nbytes", "forward"],
    "Structure": ["density", "sparsity", "pattern", "to_dict"],
    "Report": ["to_dict"],
    "Profile": ["to_dict"],
}
MADE_ONLY_BY_SPARSEKIT = ["PackedWeight", "Report", "SparsekitError", "SparsekitWarning"]
KEYED_BY_NAME = {"refusals", "backends", "models", "prices"}  # of a backend, or of a kind of work


def signatures():
    """For each public function, class and method: its parameters' names, kinds and defaults."""
    found = {name: getattr(sk, name) for name in sk.__all__ if name not in MADE_ONLY_BY_SPARSEKIT}
    for owner, names in ATTRIBUTES.items():
        members = {f"{owner}.{name}": getattr(getattr(sk, owner), name, None) for name in names}
        found |= {name: member for name, member in members.items() if callable(member)}
    return {
        name: [
            [each.name, each.kind.name, None if each.default is each.empty else repr(each.default)]
            for each in inspect.signature(function).parameters.values()
        ]
        for name, function in found.items()
    }


def attributes():
    packed = subjects.prepared_weights()[0]
    examples = [packed, packed.structure, packed.plan(1), sk.SparseLinear(2, 2), sk.explain(packed)]
    found = list(sk.__all__)
    for example in [*examples, sk.Profile({})]:
        kind = type(example).__name__
        fields = dataclasses.fields(example) if dataclasses.is_dataclass(example) else []
        names = [*ATTRIBUTES.get(kind, []), *(field.name for field in fields)]
        found += [f"{kind}.{name}" for name in names if hasattr(example, name)]
    return sorted(found)


def flags():
    """Each command's arguments, with how many values they take, and their choices."""
    with (
        mock.patch.object(argparse.ArgumentParser, "parse_args", autospec=True) as parse,
        contextlib.suppress(SystemExit),
    ):
        parse.side_effect = SystemExit
        main([])
    top = parse.call_args.args[0]
    commands = next(each.choices for each in top._actions if each.dest == "command")
    return sorted(
        f"{command} {name} nargs={action.nargs} {choice}".strip()
        for command, parser in {"": top, **commands}.items()
        for action in parser._actions
        for name in action.option_strings or [action.dest]
        for choice in action.choices or [""]
    )


def json_keys(checkpoint, folder):
    """The path to every key of every report. It calibrates, into `folder`."""
    layer, profile = subjects.converted_model()[0], folder / "quick.json"
    commands = [
        ["info"],
        ["cache"],
        ["explain", checkpoint],
        ["compress", checkpoint, folder / "plain.safetensors", "--expand"],
        ["bench", "--shape=32x32", "--sparsity=0.9", "--rows=1"],
        ["calibrate", "--quick", "--dtype=fp32", "--output", profile],
    ]
    documents = {f"sparsekit {command[0]}": _printed(command) for command in commands} | {
        "analyze": sk.analyze(torch.eye(8)).to_dict(),
        "explain weight": sk.explain(torch.eye(8)).to_dict(),
        "explain layer": sk.explain(layer).to_dict(),
        "explain model": sk.explain(subjects.converted_model()).to_dict(),
        "profile": json.loads(profile.read_text()),
    }
    return sorted({path for name, each in documents.items() for path in _paths(each, f"{name}: ")})


def _printed(command):
    with contextlib.redirect_stdout(io.StringIO()) as output:
        assert main([*map(str, command), "--json"]) == 0
    return json.loads(output.getvalue())


def _paths(value, path):
    if isinstance(value, list | tuple):
        for item in value:
            yield from _paths(item, f"{path}[]")
    elif isinstance(value, dict):
        for key, item in value.items():
            own = f"{path}.{'*' if path.rpartition('.')[2] in KEYED_BY_NAME else key}"
            yield own
            yield from _paths(item, own)
