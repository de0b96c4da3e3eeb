"""Tell the paths among the arguments of a user's class, which need not declare them."""

import os
import re


def names_existing_path(text: str, key: str) -> bool:
    """Whether the argument means a file or folder that is there, and is not just a word such as `train`."""
    named_like_one = re.search(r"(path|root|dir|directory|folder|file)s?(\.\d+)?$|^model\.name$", key)
    return bool(named_like_one or re.search(r"\w\.\w+$|\w/|/\w", text)) and os.path.exists(text)


def is_local_path(text: str) -> bool:
    return os.path.isabs(text) and os.path.exists(text)
