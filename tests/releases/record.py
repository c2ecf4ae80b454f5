"""Record a release: `python -m tests.releases.record FOLDER`, with that release installed.

A recorded folder is never written again.
"""

import json
import os
import pickle
import sys
import tempfile
from pathlib import Path

import torch

import sparsekit as sk

from . import subjects, surface


def record(folder, scratch):
    folder.mkdir()
    model, weights = subjects.converted_model(), subjects.prepared_weights()
    sk.save(model, folder / "compact.safetensors")
    torch.save(model, folder / "model.pt")
    (folder / "prepared.pickle").write_bytes(pickle.dumps(weights))
    sk.save(subjects.rounded_model(), folder / "model.safetensors")  # so named, it has decoys
    torch.save(subjects.rounded_model(), folder / "rounded.pt")
    sk.save_pretrained(subjects.mixture(), folder / "pretrained")
    (folder / "matrices.pickle").write_bytes(pickle.dumps(subjects.prepared_matrices()))
    torch.save(subjects.frozen_model(), folder / "frozen.pt")
    torch.save(subjects.graph_layer(), folder / "graph.pt")
    (folder / "listed.pickle").write_bytes(pickle.dumps(subjects.listed_matrices()))
    profile = sk.calibrate(effort="quick", dtypes="float32", output=folder / "profile.json")
    results = [
        weights[0].plan(2),
        weights[0].structure,
        sk.Profile(profile.machine, profile.sections),
        sk.explain(weights[0]),
        sk.explain(model),
    ]
    (folder / "results.pickle").write_bytes(pickle.dumps(results))
    public = {
        "signatures": surface.signatures(),
        "attributes": surface.attributes(),
        "flags": surface.flags(),
        "json_keys": surface.json_keys(folder / "compact.safetensors", scratch),
        "backends": sk.backend_names(),
    }
    lines = [f" {json.dumps(name)}: {_one_a_line(value)}" for name, value in public.items()]
    (folder / "surface.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


def _one_a_line(value):
    if isinstance(value, dict):
        pairs = (f"  {json.dumps(name)}: {json.dumps(each)}" for name, each in value.items())
        return "{\n" + ",\n".join(pairs) + "\n }"
    return "[\n" + ",\n".join(f"  {json.dumps(each)}" for each in value) + "\n ]"


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["SPARSEKIT_CACHE_DIR"] = scratch
        record(Path(sys.argv[1]), Path(scratch))
