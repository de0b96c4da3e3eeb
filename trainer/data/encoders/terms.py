"""Documents as bags of terms, weighted by TF-IDF."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, islice

import numpy as np

from trainer.data.batch import Padded
from trainer.data.encoders.encoder import Encoder
from trainer.data.encoders.term_counts import Numbers, TermCounter, Words, is_word, pieces_of
from trainer.data.encoders.text import padded, spans_of
from trainer.schema import Field, Schema

# A text has more pairs and pieces than words, and they are the less reliable, so each counts for less.
_PAIR_OR_PIECE_WEIGHT = 0.55
_MOST_TERMS, _MOST_PARAMETERS = 200_000, 8_000_000
_CHARACTERS_IN_GROUP, _GROUPS_TO_LEARN_FROM = 500_000, 40


@dataclass(frozen=True, kw_only=True)
class TermEncoder(Encoder):
    """The input is the numbers of a document's distinct terms, and their weights, which have a norm of one."""

    kind = "terms"

    terms: list[str]  # numbered from 1, since 0 pads
    weights: list[float]
    column: str | None = None  # the heading of the texts, if they came from a table that has one

    @property
    def schema(self) -> Schema:
        terms = Field(("length",), (None,), "int64", vocab_size=len(self.terms) + 1)
        return Schema({"terms": terms, "weights": Field(("length",), (None,), "float32")}, self.target, "keyword")

    def encode(self, raw: Sequence[str]) -> dict[str, Padded]:
        arrays, lengths, _ = self.tokenize(raw)
        spans = spans_of(lengths)
        return {"terms": padded(arrays["tokens"], spans), "weights": padded(arrays["weights"], spans)}

    def tokenize(self, texts: Sequence[str]) -> tuple[dict[str, np.ndarray], list[int], int]:
        """As `DocumentEncoder.tokenize`. No document is ever too long."""
        bags = [self._bags(group) for group in _in_groups(texts)]
        terms, weights, lengths = (np.concatenate(parts) for parts in zip(*bags, strict=True))
        return {"tokens": terms, "weights": weights}, lengths.tolist(), 0

    def _bags(self, texts: list[str]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The documents' terms and weights, end to end, and how many each has. One with none gets one of padding."""
        documents, terms, times = self._counter.count(Words(texts))
        weights = (1 + np.log(times)) * self._weight_of[terms]
        weights /= np.sqrt(np.bincount(documents, weights**2))[documents]
        lengths = np.bincount(documents, minlength=len(texts))
        empty = np.cumsum(lengths)[lengths == 0]
        terms, weights = np.insert(terms, empty, 0), np.insert(weights, empty, 0)
        return terms.astype(np.int32), weights.astype(np.float32), lengths.clip(min=1)

    @cached_property
    def _counter(self) -> TermCounter:
        return TermCounter(self.terms)

    @cached_property
    def _weight_of(self) -> np.ndarray:
        return np.array([0, *self.weights])


def learn_terms(texts: Iterable[str], classes: Sequence[int]) -> dict[str, list[str] | list[float]]:
    """The `terms` and `weights` of an encoder, from training documents in random order and the class of each."""
    groups = [Words(group) for group in islice(_in_groups(texts), _GROUPS_TO_LEARN_FROM)]
    documents = sum(group.size for group in groups)
    _, labels = np.unique(classes[:documents], return_inverse=True)
    class_count = int(labels.max()) + 1

    candidates = _candidates(groups)
    occurrences = list(_occurrences(candidates, groups, labels))
    frequency = sum(np.bincount(terms, minlength=len(candidates)) for terms, _ in occurrences)
    are_words = np.array([is_word(term) for term in candidates], bool)
    chosen = _commonest(np.asarray(frequency), are_words, min(_MOST_TERMS, _MOST_PARAMETERS // class_count))

    column_of = np.full(len(candidates), len(chosen))  # one more column takes the terms that were not chosen
    column_of[chosen] = np.arange(len(chosen))
    table = np.zeros((class_count, len(chosen) + 1))
    for terms, their_labels in occurrences:
        np.add.at(table.reshape(-1), their_labels * table.shape[1] + column_of[terms], 1.0)
    table = table[:, :-1]

    inverse_frequency = 1 + np.log((1 + documents) / (1 + table.sum(0)))
    weights = inverse_frequency * _relevance(table) * np.where(are_words[chosen], 1, _PAIR_OR_PIECE_WEIGHT)
    return {"terms": [candidates[place] for place in chosen], "weights": weights.round(4).tolist()}


def _in_groups(texts: Iterable[str]) -> Iterator[list[str]]:
    """Counting takes tens of bytes for each character, so a group is bounded by those."""
    group, characters = [], 0
    for text in texts:
        group.append(text)
        characters += len(text)
        if characters >= _CHARACTERS_IN_GROUP:
            yield group
            group, characters = [], 0
    if group:
        yield group


def _candidates(groups: list[Words]) -> list[str]:
    """Every word, then every piece, then the pairs that recur."""
    words = list(dict.fromkeys(chain.from_iterable(group.distinct for group in groups)))
    pieces = dict.fromkeys(chain.from_iterable(map(pieces_of, words)))
    return [*words, *pieces, *TermCounter(words).repeated_pairs(groups)]


def _occurrences(terms: list[str], groups: list[Words], labels: Numbers) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """For every term that a document holds, its place in `terms` and the document's label. A group at a time."""
    counter, first_document = TermCounter(terms), 0
    for group in groups:
        counts = counter.count(group)
        yield (counts.terms - 1).astype(np.int32), labels[first_document + counts.documents].astype(np.int32)
        first_document += group.size


def _commonest(frequency: Numbers, are_words: np.ndarray, most: int) -> Numbers:
    """The places of the terms to keep. Ties keep their order, so that no pair is kept without its words."""
    order = np.argsort(-frequency, kind="stable")
    return order[((frequency > 1) | are_words)[order]][:most]


def _relevance(table: np.ndarray) -> np.ndarray:
    """How well each term tells some class from the rest, given the counts [classes, terms].

    This is naive Bayes' log-count ratio, smoothed so that a rare term says little, under a root that tempers it.
    """
    table = table[table.any(axis=1)]
    if len(table) < 2:
        return np.ones(table.shape[1])
    share = table.sum(1, keepdims=True) / table.sum()
    inside = table / share + 2
    outside = (table.sum(0) - table) / (1 - share) + 2
    return np.sqrt(np.abs(np.log(inside / outside)).max(0) + 0.1)
