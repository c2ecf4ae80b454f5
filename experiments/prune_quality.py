"""What `sk.prune` costs in quality, time and memory, and how fast its result loads.

    python experiments/prune_quality.py decoder embedder depth loading [--keep FOLDER]

Each measurement of memory has a fresh process. `--keep` saves the decoder that ADMM pruned, for
`whole_models.py --decoder`.
"""

import argparse
import copy
import multiprocessing
import re
import statistics
import tempfile
import time
import warnings
from pathlib import Path
from unittest import mock

import common
import texts
import torch
import torch.nn.functional as F
import transformers

import sparsekit as sk
from sparsekit.nn.batches import calls_of
from sparsekit.pruning import inputs
from sparsekit.report import comparison

EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
METHODS = "magnitude", "wanda", "admm"
LOADS, STOCK = 7, "stock float32"

warnings.filterwarnings("ignore", category=sk.SparsekitWarning)


def afresh(function, *arguments):
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        return pool.apply(function, arguments)


def megabytes(field):
    return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) * 1.024e-3


def costs_of_pruning(model, sparsity, data, method):
    """The seconds, and how far the process grew beyond the model, which must be resident."""
    Path("/proc/self/clear_refs").write_text("5")  # forget the peak so far
    before, start = megabytes("VmRSS"), time.perf_counter()
    sk.prune(model, sparsity, data, method=method)
    return {"seconds": time.perf_counter() - start, "further MB": megabytes("VmHWM") - before}


def load_decoder():
    return transformers.AutoModelForCausalLM.from_pretrained(texts.DECODER, dtype=torch.float32)


def one_decoder(method, keep):
    model, (data, judging) = load_decoder(), texts.halves(texts.DECODER)
    costs, dense = costs_of_pruning(model, 0.5, data, method), load_decoder()
    if keep and method == "admm":
        sk.save_pretrained(model, keep)
    distance = comparison.distances(dense, [model], calls_of(dense, judging))[1][0]
    before, after = texts.perplexity(dense, judging), texts.perplexity(model, judging)
    quality = {"dense perplexity": before, "perplexity": after, "over dense": after / before}
    return {"method": method, **quality, "KL": distance.to_dict()["kl_divergence"], **costs}


def decoder(arguments):
    return [afresh(one_decoder, method, arguments.keep) for method in METHODS]


def embedder(_):
    dense = transformers.AutoModel.from_pretrained(EMBEDDER)
    data, judging = texts.paragraphs(EMBEDDER)

    def embeddings(model):
        return torch.cat([(model(**b)[0] * b.attention_mask[..., None]).sum(1) for b in judging])

    cases = [(method, share, inputs.CORRECTION) for share in (0.5, 0.7) for method in METHODS]
    for method, share, correction in [*cases, ("admm", "2:4", inputs.CORRECTION), ("admm", 0.7, 0)]:
        model = copy.deepcopy(dense)
        with mock.patch.object(inputs, "CORRECTION", correction):
            seconds = costs_of_pruning(model, share, data, method)["seconds"]
        cosine = float(F.cosine_similarity(embeddings(model), embeddings(dense)).mean())
        name = method if correction else f"{method}, uncorrected"
        yield {"method": name, "zeros": share, "cosine": cosine, "seconds": seconds}


def one_depth(blocks):
    sizes = {"hidden_size": 256, "intermediate_size": 512, "num_attention_heads": 4}
    config = transformers.LlamaConfig(vocab_size=256, num_hidden_layers=blocks, **sizes)
    model, data = transformers.LlamaForCausalLM(config), torch.randint(256, (8, 1, 256))
    facts = {"blocks": blocks, "model MB": comparison.bytes_of(model) / 1e6}
    return facts | costs_of_pruning(model, 0.5, list(data), "admm")


def depth(_):
    return [afresh(one_depth, blocks) for blocks in (4, 40)]


def one_load(folder, is_stock):
    kind, load, warm_up = transformers.LlamaForCausalLM, sk.from_pretrained, sk.warm_up
    before, start = megabytes("RssAnon"), time.perf_counter()
    if is_stock:
        model = kind.from_pretrained(folder)
    else:
        warm_up(model := load(folder))
    seconds, private = time.perf_counter() - start, megabytes("RssAnon") - before
    layers = [each for each in model.modules() if isinstance(each, sk.SparseLinear)]
    table = model.get_input_embeddings().weight
    return seconds, private, sum(each.nbytes for each in layers if each.weight is not table) / 1e6


def loading(_):
    model = sk.prune(load_decoder(), 0.5, method="magnitude")
    with tempfile.TemporaryDirectory() as root:
        folders = {name: Path(root, name) for name in (STOCK, "float32", "bfloat16", "int8")}
        model.save_pretrained(folders[STOCK])
        sk.save_pretrained(model, folders["float32"])
        sk.save_pretrained(copy.deepcopy(model).bfloat16(), folders["bfloat16"])
        sk.save_pretrained(sk.convert(model, quantize="int8"), folders["int8"])
        del model
        rounds = [
            {name: afresh(one_load, folder, name == STOCK) for name, folder in folders.items()}
            for _ in range(1 + LOADS)
        ][1:]  # the first may have compiled
        for name, folder in folders.items():
            seconds, private, packed = zip(*(each[name] for each in rounds), strict=True)
            yield {
                "weights": name,
                "folder MB": sum(path.stat().st_size for path in folder.iterdir()) / 1e6,
                "seconds": statistics.median(seconds),
                "least": min(seconds),
                "most": max(seconds),
                "private MB": statistics.median(private),
                "packed MB": statistics.median(packed),
            }


def main() -> None:
    parts = {part.__name__: part for part in (decoder, embedder, depth, loading)}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("parts", nargs="+", choices=parts)
    parser.add_argument("--keep", type=Path, metavar="FOLDER")
    arguments = parser.parse_args()
    for name in arguments.parts:
        common.publish(f"prune_{name}", list(parts[name](arguments)))


if __name__ == "__main__":
    main()
