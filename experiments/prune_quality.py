"""What `sk.prune` costs in quality, time and memory, and how fast its result loads.

    python experiments/prune_quality.py decoder encoder embedder --text FILE
    python experiments/prune_quality.py cost loading

FILE is UTF-8 prose with a paragraph to a line. ADMM's settings were tuned on Python's help topics,
so quality is judged on the second half of FILE. Each measurement of memory has a fresh process.
"""

import argparse
import copy
import multiprocessing
import statistics
import tempfile
import time
import warnings
from pathlib import Path

import common
import psutil
import texts
import torch
import transformers

import sparsekit as sk
from sparsekit.nn.example.batches import calls_of
from sparsekit.report.compare import comparison

EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
METHODS = "magnitude", "wanda", "admm"
LOADS, STOCK = 7, "stock float32"

warnings.filterwarnings("ignore", category=sk.SparsekitWarning)


def afresh(function, *arguments):
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        return pool.apply(function, arguments)


def private_megabytes():
    memory = psutil.Process().memory_info()
    return (memory.rss - memory.shared) / 1e6


def costs_of_pruning(model, sparsity, data, method):
    """The seconds, and how far the process grew beyond the model, which must be resident."""
    Path("/proc/self/clear_refs").write_text("5")  # forget the peak so far
    before, start = common.resident_bytes(), time.perf_counter()
    sk.prune(model, sparsity, data, method=method)
    seconds, further = time.perf_counter() - start, common.peak_resident_bytes() - before
    return {"seconds": seconds, "further MB": further / 1e6}


def load_decoder():
    return transformers.AutoModelForCausalLM.from_pretrained(texts.DECODER, dtype=torch.float32)


def variants(dense, data, cases):
    """Yield a name, and a float model that is pruned or an int8 one that is not."""
    yield "int8, not pruned", sk.convert(copy.deepcopy(dense), quantize="int8")
    for method, share in cases:
        yield f"{method}, {share}", sk.prune(copy.deepcopy(dense), share, data, method=method)


def figures(dense, model, judging):
    return comparison.distances(dense, [model], calls_of(dense, judging))[1][0].to_dict()


def decoder(text):
    dense, (data, judging) = load_decoder(), texts.halves(texts.DECODER, text, 32)

    def perplexities(model):
        """That of each quarter of the passages."""
        return torch.tensor([texts.perplexity(model, judging[i : i + 8]) for i in range(0, 32, 8)])

    before = perplexities(dense)
    for name, model in variants(dense, data, [(method, 0.5) for method in METHODS]):
        ratios, found = perplexities(model) / before, figures(dense, model, judging)
        yield {
            "variant": name,
            "dense perplexity": float(before.log().mean().exp()),
            "over dense": float(ratios.log().mean().exp()),
            "least quarter": float(ratios.min()),
            "most quarter": float(ratios.max()),
            "KL": found["kl_divergence"],
            "loss": found["loss"],
        }


def states(name, data, judging, cases):
    dense = transformers.AutoModel.from_pretrained(name)
    for variant, model in variants(dense, data, cases):
        found = figures(dense, model, judging)
        yield {"variant": variant, "1 - cosine": 1 - found["cosine"], "loss": found["loss"]}


def encoder(text):
    cases = [("admm", 0.5), ("admm", 0.9)]
    return states(texts.ENCODER, *texts.paragraphs(texts.ENCODER, text), cases)


def embedder(text):
    cases = [(method, share) for share in (0.5, 0.7) for method in METHODS] + [("admm", "2:4")]
    return states(EMBEDDER, *texts.paragraphs(EMBEDDER, text), cases)


def one_cost(blocks):
    if blocks is None:
        name, model, data = "SmolLM2-135M", load_decoder(), texts.halves(texts.DECODER)[0]
    else:
        sizes = {"hidden_size": 256, "intermediate_size": 512, "num_attention_heads": 4}
        config = transformers.LlamaConfig(vocab_size=256, num_hidden_layers=blocks, **sizes)
        name, model = f"Llama of {blocks} blocks", transformers.LlamaForCausalLM(config)
        data = list(torch.randint(256, (8, 1, 256)))
    facts = {"model": name, "model MB": comparison.bytes_of(model) / 1e6}
    return facts | costs_of_pruning(model, 0.5, data, "admm")


def cost(_):
    return [afresh(one_cost, blocks) for blocks in (4, 40, None)]


def one_load(folder, is_stock):
    kind, load, warm_up = transformers.LlamaForCausalLM, sk.from_pretrained, sk.warm_up
    before, start = private_megabytes(), time.perf_counter()
    if is_stock:
        model = kind.from_pretrained(folder)
    else:
        warm_up(model := load(folder))
    seconds, private = time.perf_counter() - start, private_megabytes() - before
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
    parts = {part.__name__: part for part in (decoder, encoder, embedder, cost, loading)}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("parts", nargs="+", choices=parts)
    parser.add_argument("--text", type=Path, metavar="FILE")
    arguments = parser.parse_args()
    if arguments.text is None and {"decoder", "encoder", "embedder"} & set(arguments.parts):
        parser.error("quality needs --text")
    text = arguments.text and arguments.text.read_text("utf-8-sig")
    for name in arguments.parts:
        common.publish(f"prune_{name}", list(parts[name](text)))


if __name__ == "__main__":
    main()
