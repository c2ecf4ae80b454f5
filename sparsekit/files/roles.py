"""Tell from names and shapes alone which of a checkpoint's tensors are layers' weights."""

import re
from collections import Counter, defaultdict
from typing import NamedTuple

from ..weights.matrix import FLOATS
from .archive import Archive

LAYER = "layer"
EMBEDDINGS, CONVOLUTIONS = "embeddings", "convolutions"
ATTENTION, OTHERS = "attention's fused projections", "other weights, such as experts or recurrent"

_TABLE = re.compile(r"emb|_lut|(^|\.)(wte|wpe|shared|relative_attention_bias)$", re.IGNORECASE)
_NO_TABLE = re.compile(r"(_out|_dim|proj\w*|dense|linear\w*|mapping\w*|fc[0-9]*)$")
_WORDS = re.compile(r"(^|\.)(wte|shared|embed_tokens|embed_in|(word|tok)_embeddings)\.weight$")
_CONV1D = re.compile(r"(^|\.)(c_attn|q_attn|c_proj|c_fc)\.weight$")
_WRITES_WORDS = re.compile("CausalLM|LMHead|MaskedLM|ConditionalGeneration|MTModel")
_HEAD = re.compile(r"(lm_head|embed_out|decoder|vocab_projector|proj_out|output|head)\.weight$")
_CLASSIFIER = re.compile(r"(^|\.)(classifier|score|fc)\.weight$")
_EXPERT, _ROUTER = re.compile(r"\.experts\."), re.compile(r"\.(gate|router)\.weight$")


class Role(NamedTuple):
    """A linear layer or a convolution."""

    key: str  # of its weight, in the archive; empty if that is not to be analysed
    name: str
    uses: int = 1
    transposed: bool = False
    refusal: str | None = None
    is_tied_to_a_table: bool = False  # which is the reason for its refusal, unless it is quantised
    stride: tuple[int, ...] = ()  # a convolution's
    share: float = 1.0  # of the rows, for one of a mixture's experts
    is_output: bool = False  # which `prune` leaves as it is


def sort_out(archive: Archive) -> tuple[list[Role], dict[str, int]]:
    """The layers, and the bytes of each kind of weight that is left out."""
    items = archive.items
    if len(items) == 1 and not next(iter(items)).endswith(".weight"):
        return [Role(key, key) for key, item in items.items() if len(item.shape) == 2], {}
    is_named = any(re.search(r"weight|\.bias$", key) for key in items)
    kinds = {key: _kind(archive, key, is_named) for key in items}
    transposes = any(_has_transposed_bias(archive, key) for key in items if _CONV1D.search(key))
    layers, left_out = [], Counter[str]()
    later_names = defaultdict(list)
    for other, first in archive.ties.items():
        later_names[first].append(other)
    for key, kind in kinds.items():
        if key in archive.ties:
            continue
        tied = [key, *later_names[key]]
        users = [each for each in tied if kinds[each] == LAYER]
        if kind := next((kinds[each] for each in tied if kinds[each] != LAYER), None):
            left_out[kind] += items[key].nbytes
        if users:
            holder = next((each for each in tied if each not in users), None)
            refusal = needed_dense(holder) if holder else _in_attention(archive, key)
            is_transposed = transposes and bool(_CONV1D.search(key))
            name = users[0].removesuffix(".weight")
            is_head = holder is not None and kinds[holder] == EMBEDDINGS
            stride = (1,) * (len(items[key].shape) - 2)
            layers.append(Role(key, name, len(users), is_transposed, refusal, is_head, stride))
    outputs = _output_layers(layers)
    layers = [each._replace(is_output=each in outputs) for each in layers]
    return layers + _unsaved_head(archive), dict(left_out)


def _output_layers(layers: list[Role]) -> list[Role]:
    """Those that look like a head and lie in no block, or the last of a plain sequence."""
    if len(layers) < 2:
        return []
    if all(each.name.isdecimal() for each in layers):
        return [max(layers, key=lambda each: int(each.name))]
    outside = [each for each in layers if without_numbers(each.name) == each.name]
    return [each for each in outside if _HEAD.search(each.key) or _CLASSIFIER.search(each.key)]


def of_a_mixture(archive: Archive, layers: list[Role]) -> tuple[list[Role], list[str]]:
    """These layers, with the experts that lie apart and without routers; and the fused experts."""
    found = {key: archive.items[key] for key in archive.items if _EXPERT.search(key)}
    fused = [key for key, item in found.items() if len(item.shape) == 3 and not item.parts]
    apart = [
        Role(key, key.removesuffix(".weight"))
        for key, item in found.items()
        if len(item.shape) == 2 and key.endswith(".weight") and _kind(archive, key, True) == OTHERS
    ]
    return [each for each in layers if not (found and _ROUTER.search(each.key))] + apart, fused


def without_numbers(name: str) -> str:
    """The name that repeated layers have in common, with * for each index."""
    return re.sub(r"(?<![^.])[0-9]+(?![^.])", "*", name)


def _kind(archive: Archive, key: str, is_named: bool) -> str | None:
    item, (module, _, last) = archive.items[key], key.rpartition(".")
    if item.dtype not in FLOATS or len(item.shape) < 2 or last.endswith("mask"):
        return None
    if last.endswith("proj_weight"):
        return ATTENTION
    # Names do not tell how many of a mixture's experts each token uses.
    is_expert = "expert" in key and (len(item.shape) > 2 or bool(archive.config))
    if (is_named and last != "weight") or (is_expert and "shared_expert" not in key):
        return OTHERS
    if len(item.shape) > 2:  # with one input channel, it is most likely depthwise
        return LAYER if len(item.shape) < 5 and item.shape[1] > 1 else CONVOLUTIONS
    is_table = (_TABLE.search(module) and not _NO_TABLE.search(module)) or _has_words(archive, key)
    return EMBEDDINGS if is_table and _bias(archive, key) is None else LAYER


def _has_words(archive: Archive, key: str) -> bool:
    """Whether it is an embedding with a row for each word."""
    shape, config = archive.items[key].shape, archive.config
    has_size = (
        shape[:1] == (config.get("vocab_size"),) and shape[0] > 1000 and not _HEAD.search(key)
    )
    return len(shape) == 2 and bool(
        _WORDS.search(key) or (has_size and not re.search(r"\.[0-9]+\.", key))
    )


def _bias(archive: Archive, key: str) -> tuple[int, ...] | None:
    bias = archive.items.get(f"{key.removesuffix('weight')}bias")
    return bias and bias.shape


def _has_transposed_bias(archive: Archive, key: str) -> bool:
    """Whether its bias shows that it is stored as (in, out).

    GPT-2's layers are, and other models' with the same names are not.
    """
    shape = archive.items[key].shape
    return shape[:1] != shape[1:] == _bias(archive, key)


def needed_dense(holder: str | None) -> str:
    return f"its weight is tied to {holder}, which needs it dense"


def _in_attention(archive: Archive, key: str) -> str | None:
    fused = f"{key.removesuffix('out_proj.weight')}in_proj_weight"
    return (
        "MultiheadAttention reads its weight and never calls it" if fused in archive.items else None
    )


def lacks_a_head(archive: Archive) -> str | None:
    """The name of the embedding of words, if the file has one and has no output layer."""
    tables = [key for key in archive.items if _has_words(archive, key)]
    return tables[0] if tables and not any(map(_HEAD.search, archive.items)) else None


def _unsaved_head(archive: Archive) -> list[Role]:
    """The tied output layer, if there is one. Hugging Face does not save it, but it takes time."""
    table, kinds = lacks_a_head(archive), str(archive.config.get("architectures"))
    if table and archive.config.get("tie_word_embeddings", True) and _WRITES_WORDS.search(kinds):
        return [Role(table, "lm_head", refusal=needed_dense(table), is_tied_to_a_table=True)]
    return []
