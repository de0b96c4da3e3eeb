"""Documents as bags of terms, weighted by TF-IDF: words, pairs of words, and runs of four characters within words."""

import functools
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import chain, pairwise

import numpy as np

from trainer.data.batch import Padded
from trainer.data.encoders.encoder import Encoder
from trainer.data.encoders.text import padded, spans_of
from trainer.schema import Field, Schema

# Chinese, Japanese and Thai put no spaces between words, so each of their characters counts as one. Python's `\w`
# leaves out combining marks, without which the words of Indian scripts would fall apart.
_UNSPACED = "\u0e00-\u0e7f\u3040-\u30ff\u3400-\u9fff"
_WORD = re.compile(rf"[{_UNSPACED}]|[^\W{_UNSPACED}]+(?:[\u0300-\u036f\u0900-\u0963\u0966-\u0dff]+\w*)*|\S")
_PIECE = "\t"  # begins a run of characters, which tells it from a word or a pair
_PIECE_LENGTH = 4
# A text has more pairs and pieces than words, and they are the less reliable, so each counts for less.
_PAIR_OR_PIECE_WEIGHT = 0.55
_MOST_TERMS, _MOST_PARAMETERS = 200_000, 8_000_000
_MOST_CHARACTERS_TO_LEARN_FROM = 20_000_000
_REMEMBERED_WORDS = 1 << 17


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
        numbers, weights = zip(*map(self._bag, texts), strict=True)
        arrays = {"tokens": np.concatenate(numbers), "weights": np.concatenate(weights)}
        return arrays, [len(bag) for bag in numbers], 0

    def _bag(self, text: str) -> tuple[np.ndarray, np.ndarray]:
        words = _words(text)
        within_words = chain.from_iterable(map(self._numbers_in_word, words))
        pairs = filter(None, map(self._number_of.get, _pairs(words)))
        numbers, counts = np.unique(np.fromiter(chain(within_words, pairs), np.int32), return_counts=True)
        if not len(numbers):
            return np.zeros(1, np.int32), np.zeros(1, np.float32)
        weights = (1 + np.log(counts)) * self._weight_of[numbers]
        return numbers, (weights / np.linalg.norm(weights)).astype(np.float32)

    @functools.cached_property
    def _number_of(self) -> dict[str, int]:
        return {term: number for number, term in enumerate(self.terms, 1)}

    @functools.cached_property
    def _weight_of(self) -> np.ndarray:
        return np.array([0, *self.weights])

    @functools.cached_property
    def _numbers_in_word(self) -> Callable[[str], list[int]]:
        def numbers(word: str) -> list[int]:
            return list(filter(None, map(self._number_of.get, _terms_in_word(word))))

        return functools.lru_cache(_REMEMBERED_WORDS)(numbers)


def learn_terms(texts: Iterable[str], classes: Iterable[int]) -> dict[str, list[str] | list[float]]:
    """The `terms` and `weights` of an encoder, from training documents in random order and the class of each."""
    by_class: dict[int, Counter[str]] = defaultdict(Counter)  # how many documents hold each term
    terms_in_word = functools.lru_cache(_REMEMBERED_WORDS)(_terms_in_word)
    documents = characters = 0
    for text, label in zip(texts, classes, strict=True):
        words = _words(text)
        by_class[label].update({*chain.from_iterable(map(terms_in_word, set(words))), *_pairs(words)})
        documents += 1
        characters += len(text)
        if characters > _MOST_CHARACTERS_TO_LEARN_FROM:
            break

    overall: Counter[str] = Counter()
    for counts in by_class.values():
        overall.update(counts)
    # Sorted in full, since the order in which a set gives its strings differs from process to process.
    terms = sorted(term for term, count in overall.items() if count > 1 or _is_word(term))
    terms.sort(key=overall.__getitem__, reverse=True)
    terms = terms[: min(_MOST_TERMS, _MOST_PARAMETERS // len(by_class))]
    table = np.array([[counts.get(term, 0) for term in terms] for counts in by_class.values()], np.float64)
    inverse_frequency = 1 + np.log((1 + documents) / (1 + table.sum(0)))
    by_kind = [1 if _is_word(term) else _PAIR_OR_PIECE_WEIGHT for term in terms]
    weights = inverse_frequency * _relevance(table) * by_kind
    return {"terms": terms, "weights": weights.round(4).tolist()}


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


def _words(text: str) -> list[str]:
    return _WORD.findall(unicodedata.normalize("NFKC", text).lower())


def _pairs(words: list[str]) -> Iterable[str]:
    return map(" ".join, pairwise(words))


def _terms_in_word(word: str) -> list[str]:
    spaced = f" {word} "
    starts = range(len(spaced) - _PIECE_LENGTH + 1)
    return [word, *(_PIECE + spaced[start : start + _PIECE_LENGTH] for start in starts)]


def _is_word(term: str) -> bool:
    return term[0] != _PIECE and " " not in term
