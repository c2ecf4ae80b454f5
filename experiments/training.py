"""An AdamW step of a pruned encoder with frozen embeddings: stock, and converted.

    python experiments/training.py --publish training

In "all", every other weight trains, and the converted model has `keep_pattern=True`. The stock one
has no mask, which is its fastest. In "lora", adapters of rank 8 train over frozen layers. The last
column is the largest relative difference of a gradient, at the non-zeros, from the stock model's.
"""

import argparse
import copy
import functools

import common
import peft
import texts
import torch
import transformers

import sparsekit as sk
from sparsekit.host.timing import Timer
from sparsekit.nn.example.batches import calls_of
from sparsekit.report.compare import comparison

CASES = [(trains, share) for trains in ("all", "lora") for share in (0.0, 0.5, 0.9)]
ADAPTED = ["q_lin", "v_lin"]


def variants(model, trains):
    stock, converted = model, sk.convert(copy.deepcopy(model), keep_pattern=trains == "all")
    made = {"stock": stock, "converted": converted}
    for name, each in made.items():
        each.base_model.embeddings.requires_grad_(False)
        if trains == "lora":
            torch.manual_seed(0)
            made[name] = peft.get_peft_model(each, peft.LoraConfig(r=8, target_modules=ADAPTED))
    return made


def backward(model, batch):
    model.zero_grad()
    model(**batch).loss.backward()


def step(model, optimizer, batch):
    backward(model, batch)
    optimizer.step()


def difference(made, batch):
    for model in made.values():
        backward(model.eval(), batch)
    found = []
    for stock, ours in zip(*(model.parameters() for model in made.values()), strict=True):
        if stock.grad is not None and stock.ndim == 2 and stock.grad.any():
            kept = stock != 0 if stock.any() else 1
            found.append(float(((stock.grad - ours.grad) * kept).norm() / stock.grad.norm()))
    return max(found)


def measure(model, trains, arguments):
    shape, made = (arguments.batch, arguments.tokens), variants(model, trains)
    batch = {
        "input_ids": torch.randint(model.config.vocab_size, shape),
        "labels": torch.randint(2, shape[:1]),
    }
    error, calls = difference(made, batch), {}
    for name, each in made.items():
        trained = [parameter for parameter in each.parameters() if parameter.requires_grad]
        optimizer = torch.optim.AdamW(trained, 1e-5, fused=arguments.fused)
        calls[name] = functools.partial(step, each.train(), optimizer, batch)
    seconds = {name: t.seconds for name, t in Timer(arguments.rounds, 0, 0).race(calls).items()}
    return {
        "stock ms": seconds["stock"] * 1e3,
        "converted ms": seconds["converted"] * 1e3,
        "speed": seconds["stock"] / seconds["converted"],
        "difference": error,
    }


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--batch", type=int, default=8)
    parser.add_argument("--tokens", type=int, default=64)
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--fused", action="store_true", help="use AdamW's fused kernel")
    parser.add_argument("--publish", metavar="NAME", help="write the results to data/NAME_CPU.csv")
    arguments = parser.parse_args()
    transformers.logging.set_verbosity_error()
    dense = transformers.AutoModelForSequenceClassification.from_pretrained(
        "distilbert/distilbert-base-uncased"
    )
    results = []
    for trains, sparsity in CASES:
        model = copy.deepcopy(dense)
        sk.prune(model.base_model, sparsity, method="magnitude")
        calls = calls_of(dense, texts.halves(texts.ENCODER)[1][::2])
        moved = comparison.distances(dense.base_model, [model.base_model], calls)[1][0]
        loss = {"loss before training": 1 - moved.to_dict()["cosine"]}
        with torch.enable_grad():
            figures = measure(model, trains, arguments)
        results.append({"trains": trains, "zeros": sparsity} | figures | loss)
    common.publish(arguments.publish, results)


if __name__ == "__main__":
    main()
