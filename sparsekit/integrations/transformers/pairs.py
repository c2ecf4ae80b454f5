"""Pairs of texts, for a model that scores them, as a reranker does."""

import io
import random
from collections import defaultdict
from pathlib import Path
from typing import Any

from torch import Tensor

from ...errors import InvalidValueError
from ...files.archive import blaming
from . import passages
from .passages import CANNOT_TELL, FEWEST, Passages

Pair = tuple[str, str]

BATCH = 16  # pairs
JUDGED_BATCHES, FEWEST_JUDGED = 8, 16  # the second counts pairs
WORDS, QUERY_WORDS = 48, 8  # of a passage that is cut from a text, and of a query from that
MOST_WORDS = 200_000


def are_scored_by(model: Any) -> bool:
    """Whether it is a reranker, or a model of entailment or of questions on a passage."""
    if "QuestionAnswering" in type(model).__name__:
        return True
    labels = [str(label).lower() for label in (model.config.id2label or {}).values()]
    has_sides = len(labels) == 1 or any("entail" in label for label in labels)
    return passages.classifies(model) and has_sides


def read_pairs(path: Path) -> list[Pair]:
    """Lines of two texts with a tab between. A text may be in quotes, as a spreadsheet puts it."""
    text = passages.read_text(path)
    with blaming(path):
        found = []
        for number, line in enumerate(io.StringIO(text), 1):
            cells = [_unquoted(cell.strip()) for cell in line.rstrip().split("\t")]
            if len(cells) == 2 and all(cells):
                found.append((cells[0], cells[1]))
            elif any(cells):
                raise InvalidValueError(
                    f"line {number:,} is not two texts with a tab between; save two columns, with "
                    "no labels and no line breaks inside a text, as tab-separated values"
                )
        if not found:
            raise InvalidValueError("it has no pairs")
    return found


def _unquoted(cell: str) -> str:
    inner = cell[1:-1]
    is_quoted = len(cell) > 1 and cell[0] == cell[-1] == '"' and '"' not in inner.replace('""', "")
    return inner.replace('""', '"') if is_quoted else cell


def made_from(text: str) -> list[Pair]:
    """Queries of a few words from passages, each beside its own passage, its neighbours and others.

    Candidates come from the query's own half of the text.
    """
    # A script that puts no spaces between words is cut every few characters.
    words = [word[i : i + 24] for word in text.split() for i in range(0, len(word), 24)]
    middle, choose, found = len(words) // 2, random.Random(0), []
    for half in (words[:middle][:MOST_WORDS], words[middle:][:MOST_WORDS]):
        length = max(min(WORDS, len(half) // BATCH), 2 * QUERY_WORDS)
        pieces = [half[at : at + length] for at in range(0, len(half) - length + 1, length)]
        if len(pieces) < BATCH:
            raise InvalidValueError(
                f"half of the text has only {len(half)} words; give some thousands of words"
            )
        for i in passages.spread(range(len(pieces)), BATCH):
            start = choose.randrange(length - QUERY_WORDS)
            by_distance = sorted(range(len(pieces)), key=lambda j: abs(j - i))
            near = by_distance[: BATCH // 2]
            others = choose.sample(by_distance[len(near) :], BATCH - len(near))
            query = " ".join(pieces[i][start : start + QUERY_WORDS])
            found += [(query, " ".join(pieces[j])) for j in (*near, *others)]
    return found


def passages_of(pairs: list[Pair], tokenizer: Any, model: Any, tokens: int) -> Passages:
    """About `tokens` from the pairs of the first queries, and batches of the others to judge on."""
    by_query = defaultdict(list)
    for pair in dict.fromkeys(pairs):
        by_query[pair[0]].append(pair)
    groups = list(by_query.values())
    first, second = groups[: len(groups) // 2], groups[len(groups) // 2 :]
    if not first or sum(map(len, second)) < FEWEST_JUDGED:
        raise InvalidValueError(
            f"the data has too few different pairs, {CANNOT_TELL}; give some hundreds, with many "
            "different first texts"
        )
    longest = passages.most_tokens(tokenizer, model)

    def batch(own: list[Pair]) -> dict[str, Tensor]:
        sides = map(list, zip(*own, strict=True))
        settings = {"truncation": True, "max_length": longest, "return_tensors": "pt"}
        return dict(tokenizer(*sides, padding=len(own) > 1, **settings))

    size = 1 if tokenizer.pad_token is None else BATCH
    shuffled = [pair for group in first for pair in group]
    random.Random(0).shuffle(shuffled)
    calibrating: list[dict[str, Tensor]] = []
    for own in passages.cut(shuffled, size):
        if sum(map(passages.count_tokens, calibrating)) < tokens:
            calibrating.append(batch(own))
    # A query with enough candidates has a batch to itself, within which ranks are compared.
    alone = [passages.spread(group, BATCH) for group in second if len(group) >= FEWEST]
    mixed = passages.cut([pair for group in second if len(group) < FEWEST for pair in group], BATCH)
    judged = passages.spread(alone + mixed, JUDGED_BATCHES)
    return Passages(
        calibrating, [batch(own) for each in judged for own in passages.cut(each, size)]
    )
