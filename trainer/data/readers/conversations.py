"""Conversations from files: rows of messages, or of a prompt and its answer."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from trainer.data.readers import decoding, files, text_files
from trainer.data.readers.table.layout import Format, name_key
from trainer.errors import Refused, abridge, suggest

Message = dict[str, Any]  # a `role` and its `content`, and whatever else the chat template reads, such as `tool_calls`
Row = Mapping[str, Any]

# The usual names of columns.
_MESSAGES = ("messages", "conversations", "conversation")
_PROMPTS = ("prompt", "instruction", "question", "input")
_ANSWERS = ("completion", "output", "response", "answer", "target")
_DETAILS = ("input", "context")  # what an instruction or a question is about, as in the Alpaca and Dolly layouts
_LIST_OF_MESSAGES = re.compile(r"""\s*\[\s*\{\s*["'](role|content)["']""")  # as a table's cell spells one
_ROLES = {
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "ai", "bot", "model", "function_call"), "assistant"),
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("tool", "function", "observation", "ipython"), "tool"),
}


@dataclass(frozen=True)
class Conversation:
    messages: list[Message]
    tools: list[Any] | None = None  # descriptions of the functions that the assistant may call
    place: str = field(default="prompt", compare=False)  # where a person finds it

    def before(self, turn: int) -> "Conversation":
        return replace(self, messages=self.messages[:turn])

    def without_last_answer(self) -> "Conversation":
        is_answered = len(self.messages) > 1 and self.messages[-1]["role"] == "assistant"
        return self.before(-1) if is_answered else self


@dataclass(frozen=True)
class Columns:
    """The columns of prompts and answers, where the user named them."""

    prompt: int | str | None = None
    target: int | str | None = None

    def conversation(self, row: Row, place: str, needs_answer: bool) -> Conversation:
        cells = {name_key(name): value for name, value in row.items()}
        tools = _parsed(cells.get("tools"), place) or None
        system = [{"role": "system", "content": cells["system"]}] if cells.get("system") else []
        listed = next((name for name in _MESSAGES if cells.get(name) is not None), None)
        if listed and (self.prompt is None or name_key(self.prompt) not in cells):
            messages = _parsed(cells[listed], place)
        else:
            messages = self._prompt_and_answer(cells, place, needs_answer)
        if not isinstance(messages, list) or not messages:
            raise Refused(f"{place}: expected a list of messages, got {abridge([repr(messages)[:60]])}.")
        return Conversation([_message(message, place) for message in system + messages], tools, place)

    def _prompt_and_answer(self, cells: Row, place: str, needs_answer: bool) -> list[Any]:
        usual = _apart_from(self.target, _PROMPTS)
        name = _find(cells, self.prompt, usual, "data.prompt", place, fallback=not needs_answer)
        prompt = cells[name]
        if name == "instruction" or (name == "question" and self.prompt is None):
            details = [cells.get(detail) for detail in _apart_from(self.target, _DETAILS)]
            if parts := [_as_text(part) for part in details if part not in (None, "")]:
                prompt = "\n\n".join(filter(None, [_text(prompt, place), *parts]))
        messages = _as_messages(prompt, "user", place)
        if needs_answer:
            answer = cells[_find(cells, self.target, _apart_from(self.prompt, _ANSWERS), "data.target", place)]
            messages += _as_messages(answer, "assistant", place)
        return messages


def find(paths: Sequence[Path]) -> list[Path]:
    """Each file as it is, and in place of each folder the files of conversations in it."""
    return files.within(paths, lambda path: files.is_table(path) or files.suffix_of(path) == ".json", "no table")


def rows(path: Path, options: Format, columns: Columns, needs_answer: bool) -> Iterator[tuple[Row, str]]:
    """Each row of a file, with where a person finds it. A text file of prompts has one on each line."""
    if not needs_answer and files.suffix_of(path) in text_files.SUFFIXES:
        return _lines_as_prompts(path, options.encoding)
    if files.suffix_of(path) in (".json", ".jsonl", ".ndjson"):
        return _json_rows(path, options.encoding)
    return _table_rows(path, options, columns)


def _lines_as_prompts(path: Path, encoding: str | None) -> Iterator[tuple[Row, str]]:
    with decoding.open_text(path, encoding) as file:
        for number, line in enumerate(file, 1):
            if line.strip():
                yield {"prompt": line.strip()}, f"{path.name}, line {number}"


def _json_rows(path: Path, encoding: str | None) -> Iterator[tuple[Row, str]]:
    """From one list of objects, or from an object on each line."""
    with decoding.open_text(path, encoding) as file:
        # In JSON Lines, a line may itself be a list of messages.
        opening = r"\s*\[" if files.suffix_of(path) == ".json" else r"\s*\[\s*\n"
        is_list = re.match(opening, file.read(1000))
        file.seek(0)
        if is_list:
            items = enumerate(_parsed(file.read(), str(path)), 1)
            placed: Iterator[tuple[Any, str]] = ((item, f"{path.name}, item {number}") for number, item in items)
        else:
            lines = ((line, f"{path.name}, line {number}") for number, line in enumerate(file, 1) if line.strip())
            placed = ((_parsed(line, place), place) for line, place in lines)
        for row, place in placed:
            if not isinstance(row, dict | list):
                raise Refused(f"{place} is not a JSON object: {str(row)[:60]!r}.")
            yield (row if isinstance(row, dict) else {"messages": row}), place


def _table_rows(path: Path, options: Format, columns: Columns) -> Iterator[tuple[Row, str]]:
    from trainer.data.readers.table.shards import Shards  # Arrow takes a while to import

    given = [column for column in (columns.prompt, columns.target) if column is not None]
    # In a table of nothing but text a header looks like any other row, so it is assumed unless positions are given.
    if options.header is None and not options.names and not any(map(_is_position, given)):
        options = replace(options, header=True)
    table, number = Shards.open([path], options, given), 0
    for chunk in table.chunks(table.names):
        for cells in zip(*(column.to_pylist() for column in chunk), strict=True):
            number += 1
            yield dict(zip(table.names, cells, strict=True)), f"{path.name}, row {number}"


def _is_position(column: int | str) -> bool:
    """Whether the column is given by its number, which the command line passes as text."""
    return str(column).removeprefix("-").isdecimal()


def _apart_from(taken: int | str | None, names: Sequence[str]) -> list[str]:
    return [name for name in names if name != name_key(taken)]


def _find(
    cells: Row, given: int | str | None, usual: Sequence[str], key: str, place: str, fallback: bool = False
) -> str:
    """The column that the user gave, or else the one with a usual name. With `fallback`, either will do."""
    names = list(cells)
    if given is not None and name_key(given) in cells:
        return name_key(given)
    if given is not None and _is_position(given) and -len(names) <= int(given) < len(names):
        return names[int(given)]
    if (given is None or fallback) and (found := [name for name in usual if name in cells]):
        rivals = [name for name in found if name not in _DETAILS]
        if len(rivals) > 1:
            raise Refused(f"{place} has the columns {' and '.join(rivals)}. Say which to use, as in {key}={rivals[0]}.")
        return found[0]
    if given is not None:
        raise Refused(f"{key}: {place} has no column {given!r}. {suggest(str(given), names)}")
    raise Refused(
        f"{place} has no column `messages`, and none called {' or '.join(usual)}. It has {abridge(names)}. "
        "Name the columns with data.prompt and data.target."
    )


def _as_messages(cell: Any, role: str, place: str) -> list[Any]:
    """A cell holds one message's text, or a list of messages."""
    if isinstance(cell, str) and _LIST_OF_MESSAGES.match(cell):
        cell = _parsed(cell, place)
    if isinstance(cell, list) and cell and all(isinstance(item, dict) and "role" in item for item in cell):
        return list(cell)
    return [{"role": role, "content": _as_text(cell)}]


def _message(given: Any, place: str) -> Message:
    """In the form that chat templates take, from that form or from ShareGPT's `from` and `value`."""
    if not isinstance(given, dict):
        raise Refused(f"{place}: a message must have a role and a content, got {str(given)[:60]!r}.")
    message = {key: value for key, value in given.items() if value is not None}
    role = str(message.pop("role", None) or message.pop("from", None)).strip().lower()
    if role not in _ROLES:
        raise Refused(f"{place}: a message has the role {role!r}. Expected system, user, assistant or tool.")
    if not given.keys() & {"content", "value", "tool_calls"}:
        raise Refused(f"{place}: a message has no `content`. It has {abridge(given)}.")
    content = message.pop("content", message.pop("value", None))
    return message | {"role": _ROLES[role], "content": _text(content, place)}


def _text(content: Any, place: str) -> str:
    if isinstance(content, list):
        if not all(isinstance(part, dict) and isinstance(part.get("text"), str) for part in content):
            raise Refused(f"{place}: a message holds something other than text.")
        content = "".join(part["text"] for part in content)
    return _as_text(content).encode(errors="replace").decode()  # JSON can spell half an emoji, which no tokenizer takes


def _as_text(value: Any) -> str:
    """Text as it is, and any other value as JSON."""
    if value is None or isinstance(value, str):
        return value or ""
    return json.dumps(value, ensure_ascii=False, default=str)


def _parsed(cell: Any, place: str) -> Any:
    """The cell, or the JSON that it spells."""
    if not isinstance(cell, str) or not cell:
        return cell
    try:
        return json.loads(cell)
    except (ValueError, RecursionError) as error:
        raise Refused(f"{place} is not JSON ({error}): {cell.strip()[:60]!r}.") from None
