"""Which spellings of a label are one class."""

import re
from collections.abc import Iterable, Sequence

from trainer.data.readers.table.spellings import TRUTHS, word_keys

_QUOTES = "'\"“”‘’"  # noqa: RUF001
_AS_TYPED = str.maketrans("‘’–—", "''--")  # noqa: RUF001  (what word processors put in their place)
_BETWEEN_WORDS = re.compile(r"\s+|(?<=[^\W\d_])[-_](?=[^\W\d_])")


def in_one_spelling(spellings: Sequence[str], known: Iterable[object] = ()) -> list[str]:
    """For each spelling, the name of its class: a `known` one if any matches, or else its first plain spelling.

    Known classes stay apart however alike they are, since a model has an output for each.
    """
    classes = [str(name) for name in known]
    keys = _label_keys([*classes, *spellings])
    own_keys = keys[len(classes) :]
    plain_first = sorted(zip(own_keys, spellings, strict=True), key=lambda pair: _stripped(pair[1]) != pair[1])
    by_key: dict[str, str] = {}
    for key, name in [*zip(keys, classes, strict=False), *plain_first]:
        by_key.setdefault(key, name)
    exact, by_word = set(classes), dict(zip(word_keys(classes), classes, strict=True))
    return [
        spelling if spelling in exact else by_word.get(word, by_key[key])
        for spelling, word, key in zip(spellings, word_keys(spellings), own_keys, strict=True)
    ]


def _label_keys(labels: Sequence[str]) -> list[str]:
    """Letter case, quotes, a closing full stop and what parts the words mean nothing. Signs such as + and # do."""
    keys = word_keys(_BETWEEN_WORDS.sub(" ", _stripped(label).translate(_AS_TYPED)) for label in labels)
    words = {key.lower() for key in keys} - {""}
    are_letters = len(words) > 2 and all(len(word) == 1 for word in words)  # y, n, t and f may be four codes
    if words <= TRUTHS.keys() and not are_letters and len({TRUTHS[word] for word in words}) == 2:
        return [key and str(TRUTHS[key.lower()]) for key in keys]
    return keys


def _stripped(label: str) -> str:
    stripped = label.strip().rstrip(".,;").strip()
    if len(stripped) > 2 and stripped[0] in _QUOTES and stripped[-1] in _QUOTES:
        stripped = stripped[1:-1]
    return stripped or label
