"""Cut documents into terms, and count them: words, pairs of words, and pieces, which are four characters of a word.

Only distinct words are looked up in Python. The work for each word of a document is done in arrays.
"""

import functools
import re
import unicodedata
from collections import defaultdict
from collections.abc import Sequence
from itertools import chain, count
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from trainer.data.ranges import ranges

Numbers = NDArray[np.int64]

# Chinese, Japanese and Thai put no spaces between words, so each of their characters counts as one. Python's `\w`
# leaves out combining marks, without which the words of Indian scripts would fall apart.
_UNSPACED = "\u0e00-\u0e7f\u3040-\u30ff\u3400-\u9fff"
_WORD = re.compile(rf"[{_UNSPACED}]|[^\W{_UNSPACED}]+(?:[\u0300-\u036f\u0900-\u0963\u0966-\u0dff]+\w*)*|\S")
_PIECE_MARK = "\t"  # begins a piece, which tells it from a word or a pair
_PIECE_LENGTH = 4
_REMEMBERED_WORDS = 1 << 17


class Words:
    """The words of some documents, end to end."""

    def __init__(self, texts: Sequence[str]) -> None:
        place_of: dict[str, int] = defaultdict(count().__next__)
        by_document = [np.fromiter(map(place_of.__getitem__, _words_in(text)), np.int64) for text in texts]
        self.size, self.distinct = len(texts), list(place_of)
        self.places = np.concatenate(by_document)  # of each word, in `distinct`
        self.documents = np.repeat(np.arange(len(texts)), [len(words) for words in by_document])


class Counts(NamedTuple):
    """An entry for each term that a document holds, in the order of the documents and then of the terms."""

    documents: Numbers
    terms: Numbers
    times: Numbers


class TermCounter:
    """Counts the given terms, which it numbers from 1. Both words of a pair must be among them."""

    def __init__(self, terms: Sequence[str]) -> None:
        self._terms, self._base = terms, len(terms) + 1  # two numbers are packed into one key, as digits in this base
        self._number_of = {term: number for number, term in enumerate(terms, 1)}
        self._numbers_in = functools.lru_cache(_REMEMBERED_WORDS)(self._look_up_word_and_pieces)
        pairs = [(self._key_of(term), number) for term, number in self._number_of.items() if _is_pair(term)]
        # The last key is above any other, so that every search ends within the array.
        self._pair_keys, self._pair_numbers = np.array([*sorted(pairs), (self._base**2, 0)]).T.copy()

    def count(self, words: Words) -> Counts:
        keys = [documents * self._base + terms for documents, terms in (self._within(words), self._pairs(words))]
        distinct, times = np.unique(np.concatenate(keys), return_counts=True)
        return Counts(*np.divmod(distinct, self._base), times)

    def repeated_pairs(self, groups: Sequence[Words]) -> list[str]:
        """The pairs that occur more than once. Every word of the documents must be among the terms."""
        keys = np.concatenate([self._neighbours(words)[1] for words in groups])
        distinct, times = np.unique(keys, return_counts=True)
        pairs = np.stack(np.divmod(distinct[times > 1], self._base), 1) - 1
        return [f"{self._terms[first]} {self._terms[second]}" for first, second in pairs.tolist()]

    def _within(self, words: Words) -> tuple[Numbers, Numbers]:
        """The document and the number of every known word and piece."""
        by_word = [self._numbers_in(word) for word in words.distinct]
        lengths = np.array([len(numbers) for numbers in by_word], np.int64)
        numbers = np.fromiter(chain.from_iterable(by_word), np.int64)
        stops, lengths = np.cumsum(lengths)[words.places], lengths[words.places]
        return np.repeat(words.documents, lengths), numbers[ranges(stops - lengths, stops)]

    def _pairs(self, words: Words) -> tuple[Numbers, Numbers]:
        """The document and the number of every known pair."""
        documents, keys = self._neighbours(words)
        places = np.searchsorted(self._pair_keys, keys)
        is_known = self._pair_keys[places] == keys
        return documents[is_known], self._pair_numbers[places[is_known]]

    def _neighbours(self, words: Words) -> tuple[Numbers, Numbers]:
        """The document and the key of every two words that follow each other."""
        numbers = np.array([self._number_of.get(word, 0) for word in words.distinct], np.int64)[words.places]
        is_same_document = words.documents[1:] == words.documents[:-1]
        return words.documents[1:][is_same_document], (numbers[:-1] * self._base + numbers[1:])[is_same_document]

    def _key_of(self, pair: str) -> int:
        first, second = pair.split(" ")
        return self._number_of[first] * self._base + self._number_of[second]

    def _look_up_word_and_pieces(self, word: str) -> list[int]:
        return list(filter(None, map(self._number_of.get, [word, *pieces_of(word)])))


def pieces_of(word: str) -> list[str]:
    spaced = f" {word} "
    return [_PIECE_MARK + spaced[start : start + _PIECE_LENGTH] for start in range(len(spaced) - _PIECE_LENGTH + 1)]


def is_word(term: str) -> bool:
    return term[0] != _PIECE_MARK and " " not in term


def _is_pair(term: str) -> bool:
    return term[0] != _PIECE_MARK and " " in term


def _words_in(text: str) -> list[str]:
    return _WORD.findall(unicodedata.normalize("NFKC", text).lower())
