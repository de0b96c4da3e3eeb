"""Keep secrets out of text that is stored or shown: values from the environment, and URLs' passwords and queries."""

import re
from urllib.parse import unquote

HIDDEN = "<hidden>"
_SHORTEST = 4  # a shorter value stands in any message by chance, and hiding it there would only garble the message

_URL = re.compile(r"[A-Za-z][\w+.-]*://[^\s'\"]+")
_PASSWORD = re.compile(r"(?P<before>://[^:/@]*:)(?!\d+(?:[/?#]|$))(?P<secret>.+)(?=@)")  # digits alone are a port
_WEB_TOKEN = re.compile(r"(?P<before>^https?://)(?P<secret>[^:/@]+)(?=@)")
# Elsewhere than on the web, a question mark with no `name=` after it belongs to a glob.
_QUERY = re.compile(r"(?P<before>^https?://[^?]*\?|\?(?=[\w.%-]+=))(?P<secret>.+?)(?=::\w+://|$)")
_ONLY_REFERENCES = re.compile(r"([\w.%-]*=?\$\{[^{}]*\}&?)+")
_NAMED_SECRET = re.compile(r"(?:pass|pwd|token|key|sig|secret)\w*=([^&]+)", re.IGNORECASE)  # a part of a query

_known_secrets: set[str] = set()


def remember(secret: str) -> None:
    """Have `conceal` hide this value in this process and in those forked from it."""
    spellings = [secret, repr(secret)[1:-1], unquote(secret), *_NAMED_SECRET.findall(secret)]
    _known_secrets.update(text for text in spellings if len(text) >= _SHORTEST)


def conceal(text: str) -> str:
    """A message without the secrets that a library or the user's code may have quoted in it."""
    for secret in sorted(_known_secrets, key=len, reverse=True):
        text = text.replace(secret, HIDDEN)
    return conceal_urls(text)


def conceal_urls(text: str) -> str:
    """The text with the password and the query of each URL replaced, unless they only say where to find them."""
    return _URL.sub(lambda url: _split_url(url[0])[0], text)


def url_secrets(text: str) -> list[str]:
    """The passwords and queries that `conceal_urls` would replace."""
    return [secret for url in _URL.findall(text) for secret in _split_url(url)[1]]


def without_hidden_parts(url: str) -> str:
    """A concealed URL as it can be used where no credentials are needed."""
    return re.sub(rf"[:?]{HIDDEN}(#\d+)?|(?<=//){HIDDEN}@", "", url)


def _split_url(url: str) -> tuple[str, list[str]]:
    """The URL with its secrets hidden, and those secrets."""
    secrets = []

    def hide(part: re.Match[str]) -> str:
        secret = part["secret"]
        if secret.startswith(HIDDEN) or "${oc.env:" in secret or _ONLY_REFERENCES.fullmatch(secret):
            return part[0]
        secrets.append(secret)
        return part["before"] + HIDDEN

    for pattern in (_QUERY, _PASSWORD, _WEB_TOKEN):
        url = pattern.sub(hide, url)
    return url, secrets
