"""Load shrunken copies of transformers' architectures, and look for any difference from its own.

    python experiments/architectures.py [MODEL_TYPE ...]

Each is saved as an ordinary folder and as a compact one. Those are opened by `sk.from_pretrained`,
and the compact one by transformers too. Tensors, config and outputs must be those of transformers
on the ordinary folder. An architecture is left out if transformers itself cannot build, save and
load it at this size. With no argument, the outcomes are written to data/architectures.csv.
"""

import collections
import contextlib
import csv
import multiprocessing
import os
import signal
import sys
import tempfile
import warnings
from pathlib import Path

import torch
import transformers
from transformers.models.auto import modeling_auto

import sparsekit as sk
from sparsekit.host import nested

MOST_WEIGHTS, SECONDS = 12_000_000, 60
SIZES = {
    1: """num_shared_experts n_shared_experts n_group topk_group n_groups mamba_n_groups expand
        mamba_expand""",
    2: """num_hidden_layers num_layers n_layer n_layers encoder_layers decoder_layers depth
        num_decoder_layers num_encoder_layers num_attention_heads num_key_value_heads n_head n_heads
        num_heads encoder_attention_heads decoder_attention_heads num_experts_per_tok moe_topk moe_k
        top_k_experts num_kv_heads mamba_n_heads mamba_num_heads""",
    4: "num_experts num_local_experts n_routed_experts moe_num_experts",
    32: """head_dim d_kv kv_channels moe_intermediate_size shared_expert_intermediate_size
        q_lora_rank kv_lora_rank d_head mamba_d_head mamba_head_dim""",
    64: """hidden_size d_model n_embd embed_dim embedding_size dim hidden_dim projection_dim
        intermediate_size ffn_dim d_ff encoder_ffn_dim decoder_ffn_dim n_inner ffn_hidden_size
        image_size out_hidden_size word_embed_proj_dim""",
    512: "vocab_size max_position_embeddings",
}
SIZE_OF = {name: size for size, names in SIZES.items() for name in names.split()}
CLASSES = (
    modeling_auto.MODEL_MAPPING_NAMES
    | modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES
    | modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
    | modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES
)


def shrunk(settings):
    """A config's settings, with small sizes."""
    depth, small = settings.get("num_hidden_layers"), {}
    for name, value in settings.items():
        if isinstance(value, dict):
            value = shrunk(value) if name.endswith("config") else value
        elif type(value) is int and name in SIZE_OF:
            value = min(value, SIZE_OF[name])
        elif type(value) is int and name.endswith(("token_id", "token_index")):
            value %= 512
        elif isinstance(value, list) and len(value) == depth and "layer" in name:
            value = [value[0], value[-1]][:depth]
        small[name] = value
    return small


def small_model(kind):
    name = CLASSES[kind]
    cls = getattr(transformers, name if isinstance(name, str) else name[0])
    config = cls.config_class.from_dict(shrunk(cls.config_class().to_dict()))
    with torch.device("meta"):
        if sum(each.numel() for each in cls(config).parameters()) > MOST_WEIGHTS:
            raise MemoryError("it stays large")
    torch.manual_seed(0)
    model = cls(config).eval()
    for weight in model.parameters():
        if weight.ndim > 1 and weight.is_floating_point():
            weight.data *= torch.rand(weight.shape) < 0.2
    return model


def outputs(model):
    """Its tensors of floats on some input, or None if it takes none of these."""
    torch.manual_seed(0)
    ids = torch.randint(3, 30, (2, 8))
    images = [torch.rand(1, 3, side, side) for side in (64, 224)]
    batches = [{"input_ids": ids, "decoder_input_ids": ids}][: model.config.is_encoder_decoder]
    batches += [{"input_ids": ids}, *({"pixel_values": each} for each in images)]
    batches += [
        {"input_values": torch.rand(1, 4000)},
        {"input_ids": ids, "pixel_values": images[0]},
    ]
    for batch in batches:
        with contextlib.suppress(Exception), torch.no_grad():
            torch.manual_seed(0)
            found = filter(torch.is_tensor, nested.leaves(model(**batch)))
            return [each for each in found if each.is_floating_point()]
    return None


def facts(model):
    parts = (model.config, getattr(model, "generation_config", None))
    settings = [each.to_dict() | {"_name_or_path": ""} for each in parts if each is not None]
    return settings, dict(model.named_buffers()), outputs(model), model.state_dict()


def compared(found, expected):
    assert found[0] == expected[0], "the configs differ"
    torch.testing.assert_close(found[1], expected[1], atol=0, rtol=0, equal_nan=True)
    assert (found[2] is None) == (expected[2] is None), "only one of them runs"
    for one, other in zip(found[2] or (), expected[2] or (), strict=True):
        size = float(other.nan_to_num(0, 0, 0).abs().max()) if other.numel() else 0
        torch.testing.assert_close(one, other, atol=1e-3 * size + 1e-6, rtol=0, equal_nan=True)
    torch.testing.assert_close(dict(found[3]), dict(expected[3]), atol=0, rtol=0, equal_nan=True)


def outcome(kind):
    """Whether it is "the same", "the same, not run", "left out" or "different"; and why."""
    with tempfile.TemporaryDirectory() as top:
        ordinary, compact = Path(top, "ordinary"), Path(top, "compact")
        try:
            (model := small_model(kind)).save_pretrained(ordinary)
            cls, expected = type(model), facts(stock := type(model).from_pretrained(ordinary))
            compared(facts(cls.from_pretrained(ordinary)), expected)  # it may make weights up
            stock.save_pretrained(Path(top, "again"))  # a constructor may change its config
            saved_again = facts(cls.from_pretrained(Path(top, "again")))
        except Exception as error:
            return "left out", type(error).__name__
        try:
            compared(facts(ours := sk.from_pretrained(ordinary, backend="numba")), expected)
            for saved in (stock, ours):
                sk.save_pretrained(saved, compact)
                compared(facts(cls.from_pretrained(compact)), saved_again)
            compared(facts(sk.from_pretrained(compact, backend="numba")), saved_again)
        except Exception as error:
            return "different", " ".join(f"{type(error).__name__}: {error}".split())[:400]
    return "the same" if expected[2] else "the same, not run", ""


def time_out(*_):
    raise TimeoutError


def in_a_worker(kind):
    torch.set_num_threads(1)
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    transformers.logging.disable_progress_bar()
    signal.signal(signal.SIGALRM, time_out)
    signal.alarm(SECONDS)
    with warnings.catch_warnings(action="ignore"):
        return kind, *outcome(kind)


def main() -> None:
    os.environ["HF_HUB_OFFLINE"] = "1"  # for the workers: some configs would fetch a backbone
    rows = []
    with multiprocessing.get_context("spawn").Pool() as pool:
        for row in pool.imap(in_a_worker, sys.argv[1:] or sorted(CLASSES)):
            rows.append(row)
            print(*row, flush=True)
    counts = collections.Counter(row[1] for row in rows)
    print(f"transformers {transformers.__version__}: {dict(counts)}")
    if not sys.argv[1:]:
        with (Path(__file__).parents[1] / "data" / "architectures.csv").open("w") as file:
            csv.writer(file, lineterminator="\n").writerows(
                [("model type", "outcome", "why"), *rows]
            )
    sys.exit("different" in counts)


if __name__ == "__main__":
    main()
