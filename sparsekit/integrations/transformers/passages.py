"""Cut a text into passages of tokens: some to prune a model with, and others to judge it on."""

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from ...errors import InvalidValueError
from ...files import hub
from ...files.archive import blaming
from . import skeleton

Item = TypeVar("Item")

LONGEST, SHORTEST = 256, 16  # tokens in a passage
JUDGING_TOKENS = 2048
FEWEST = 8  # passages to judge on
SAMPLES, SAMPLE_TOKENS = 64, 48  # for a model that gives one output for a whole passage
CHARACTERS_FOR_A_TOKEN = 100  # so much of each half is read, for each token that is wanted
PHRASE = 8  # tokens. A passage is no use for judging if most of its phrases have come before.
CANNOT_TELL = "so it cannot tell a good model from a broken one, and nothing was written"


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
    """About `tokens` from the first half of the text, and new passages from the second."""
    middle, most = len(text) // 2, CHARACTERS_FOR_A_TOKEN * max(tokens, JUDGING_TOKENS)
    first, second = (
        tokenizer(half[:most], add_special_tokens=False, verbose=False).input_ids
        for half in (text[:middle], text[middle:])
    )
    if (fewest := min(len(first), len(second))) < 2 * FEWEST * SHORTEST:
        raise InvalidValueError(
            f"half of the text has only {fewest} tokens; give some thousands of words"
        )
    before, after = _special_tokens(tokenizer)
    room = max(most_tokens(tokenizer, model) - len(before) - len(after), 1)

    def batch(rows: Sequence[list[int]]) -> dict[str, Tensor]:
        ids = torch.tensor([[*before, *row, *after] for row in rows])
        if model.config.is_encoder_decoder and not classifies(model):
            return {"input_ids": ids, "decoder_input_ids": ids}
        return {"input_ids": ids}

    is_pooled = classifies(model)
    room = min(room, SAMPLE_TOKENS) if is_pooled else room
    calibrating = _spread_over(first, min(room, fewest, tokens), tokens)
    length = min(room, len(second) // (2 * FEWEST))
    count = SAMPLES if is_pooled else max(JUDGING_TOKENS // length, FEWEST)
    every = _spread_over(second, length, len(second))
    judging = spread(list(_new_ones(every, calibrating)), count)
    if len(judging) < FEWEST:
        raise InvalidValueError(
            f"the second half of the text repeats itself or the first, {CANNOT_TELL}; give some "
            "thousands of words of varied text"
        )
    # A decoder that classifies cannot find the ends of several passages without a padding token.
    size = FEWEST if is_pooled and model.config.pad_token_id is not None else 1
    return Passages(*(list(map(batch, cut(rows, size))) for rows in (calibrating, judging)))


def most_tokens(tokenizer: Any, model: Any) -> int:
    """The longest passage, with its special tokens."""
    positions = getattr(model.config, "max_position_embeddings", None) or 0
    positions = positions if positions > 0 else LONGEST + 2
    return min(LONGEST, tokenizer.model_max_length, positions - 2)  # two may be kept for padding


def count_tokens(batch: dict[str, Tensor]) -> int:
    """How many it has, padding aside."""
    return int(batch.get("attention_mask", torch.ones_like(batch["input_ids"])).sum())


def spread(items: Sequence[Item], count: int) -> list[Item]:
    """So many of them, or all, at even distances."""
    return list(items[:: max(len(items) // count, 1)][:count])


def cut(items: Sequence[Item], size: int) -> list[list[Item]]:
    """In order, in lists of this size."""
    return [list(items[at : at + size]) for at in range(0, len(items), size)]


def classifies(model: Any) -> bool:
    return "SequenceClassification" in type(model).__name__


def _spread_over(ids: list[int], length: int, tokens: int) -> list[list[int]]:
    count = max(min(round(tokens / length), len(ids) // length), 1)
    return [ids[at : at + length] for at in range(0, len(ids), len(ids) // count)[:count]]


def _new_ones(rows: Iterable[list[int]], known: Iterable[list[int]]) -> Iterator[list[int]]:
    def phrases(row: list[int]) -> set[tuple[int, ...]]:
        return {tuple(row[i : i + PHRASE]) for i in range(max(len(row) - PHRASE + 1, 1))}

    seen = set[tuple[int, ...]]().union(*map(phrases, known))
    for row in rows:
        if 2 * len((own := phrases(row)) - seen) > len(row) - PHRASE:
            yield row
        seen |= own


def _special_tokens(tokenizer: Any) -> tuple[list[int], list[int]]:
    """Those that the tokenizer puts before any text, and after it."""
    bare, whole = (tokenizer("a", add_special_tokens=adds).input_ids for adds in (False, True))
    start = next((i for i in range(len(whole)) if whole[i : i + len(bare)] == bare), 0)
    return whole[:start], whole[start + len(bare) :]
