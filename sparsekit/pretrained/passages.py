"""Cut a text into passages of tokens: some to prune a model with, and others to judge it on."""

from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..errors import InvalidValueError
from ..files import hub
from ..files.archive import blaming
from . import skeleton

LONGEST, SHORTEST = 256, 16  # tokens in a passage
JUDGING_TOKENS = 2048
CHARACTERS_FOR_A_TOKEN = 100  # so much of each half is read, for each token that is wanted


class Passages(NamedTuple):
    calibrating: list[dict[str, Tensor]]
    judging: list[dict[str, Tensor]]


def read_text(path: Path) -> str:
    with blaming(path):
        try:
            text = path.read_text("utf-8-sig")
        except UnicodeDecodeError:
            raise InvalidValueError("it is not UTF-8 text; save it as that") from None
        if "\0" in text:
            raise InvalidValueError("it has null bytes, as UTF-16 does; save it as UTF-8 text")
        if not text.strip():
            raise InvalidValueError("it is empty")
    return text


def tokenizer_of(source: str) -> Any:
    try:
        load = skeleton.transformers().AutoTokenizer.from_pretrained
        tokenizer = load(source, trust_remote_code=False)
    except Exception as error:  # the hub's client and the tokenizers raise errors of many kinds
        raise InvalidValueError(
            f"cannot load a tokenizer from {source} ({hub.said(error)})"
        ) from None
    if len(tokenizer) <= len(tokenizer.all_special_ids):  # transformers makes one up from nothing
        raise InvalidValueError(f"{source} has no tokenizer; save the model's own there")
    return tokenizer


def passages_of(text: str, tokenizer: Any, model: Any, tokens: int) -> Passages:
    """About `tokens` from the first half of the text, and some from the second."""
    middle, most = len(text) // 2, CHARACTERS_FOR_A_TOKEN * max(tokens, JUDGING_TOKENS)
    halves = [
        tokenizer(half[:most], add_special_tokens=False, verbose=False).input_ids
        for half in (text[:middle], text[middle:])
    ]
    if (fewest := min(map(len, halves))) < SHORTEST:
        raise InvalidValueError(
            f"half of the text has only {fewest} tokens; give some thousands of words"
        )
    before, after = _special_tokens(tokenizer)
    positions = getattr(model.config, "max_position_embeddings", None) or 0
    positions = positions if positions > 0 else LONGEST + 2
    # Some models keep their first two positions for padding.
    room = min(LONGEST, tokenizer.model_max_length, positions - 2) - len(before) - len(after)
    length = max(min(room, fewest, tokens), 1)

    def spread(ids: list[int], wanted: int) -> list[dict[str, Tensor]]:
        count = max(min(round(wanted / length), len(ids) // length), 1)
        starts = [i * (len(ids) // count) for i in range(count)]
        return [_batch(model, [*before, *ids[at : at + length], *after]) for at in starts]

    return Passages(spread(halves[0], tokens), spread(halves[1], JUDGING_TOKENS))


def _special_tokens(tokenizer: Any) -> tuple[list[int], list[int]]:
    """Those that the tokenizer puts before any text, and after it."""
    bare, whole = (tokenizer("a", add_special_tokens=adds).input_ids for adds in (False, True))
    start = next((i for i in range(len(whole)) if whole[i : i + len(bare)] == bare), 0)
    return whole[:start], whole[start + len(bare) :]


def _batch(model: Any, tokens: list[int]) -> dict[str, Tensor]:
    ids = torch.tensor([tokens])
    if model.config.is_encoder_decoder:
        return {"input_ids": ids, "decoder_input_ids": ids}
    return {"input_ids": ids}
