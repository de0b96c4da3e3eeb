"""Write a conversation out as a model's chat template does, and find the answers in the text."""

import re
from dataclasses import dataclass
from datetime import datetime
from typing import Any

from trainer.data.readers.conversations import Conversation
from trainer.errors import Refused

# For a model that has no template: `User: ...` and `Assistant: ...` on lines of their own.
PLAIN = (
    "{{ bos_token or '' }}{% for message in messages %}{{ message.role | capitalize }}: {{ message.content }}"
    "{% if message.role == 'assistant' %}{{ eos_token }}{% endif %}{{ '\n' }}{% endfor %}"
    "{% if add_generation_prompt %}Assistant:{% endif %}"
)
# The input of an encoder-decoder model that has no template. A lone prompt stays as it is.
PLAIN_INPUT = (
    "{% for message in messages %}{% if messages | length > 1 %}{{ message.role | capitalize }}: {% endif %}"
    "{{ message.content }}{% if not loop.last %}{{ '\n' }}{% endif %}{% endfor %}"
)
_MARK = "AnAnswerGoesHere"


@dataclass
class Transcript:
    text: str
    answers: list[tuple[int, int]]  # where each starts and stops in the text, its end-of-turn token included


def with_todays_date(template: str) -> str:
    """Some templates write the date. Fixed once, it is the same when the run resumes on another day."""
    return re.sub(r"""strftime_now\((['"])(.*?)\1\)""", lambda call: repr(datetime.now().strftime(call[2])), template)


def answer_turns(conversation: Conversation) -> list[int]:
    """The turns to learn from: the assistant's that follow something, say something, and do not have `weight: 0`."""
    turns, is_prompted = [], False
    for turn, message in enumerate(conversation.messages):
        says_something = bool(message["content"].strip() or message.get("tool_calls"))
        if is_prompted and says_something and message["role"] == "assistant" and message.get("weight") != 0:
            turns.append(turn)
        is_prompted |= says_something
    return turns


class ChatTemplate:
    def __init__(self, tokenizer: Any) -> None:
        """`tokenizer` is one of transformers', which runs its template in Jinja's sandbox."""
        self.tokenizer = tokenizer
        example = Conversation([{"role": "user", "content": "Hello"}, {"role": "assistant", "content": _MARK}])
        after_answer = self._render(example, open_next_turn=False).partition(_MARK)[2]
        marks = [token for token in tokenizer.get_added_vocab() if token.strip() and token in after_answer]
        self.end_of_turn: str = min(marks, key=after_answer.index, default=tokenizer.eos_token)
        self._before_end_of_turn = after_answer.partition(self.end_of_turn)[0] if marks else ""

    def prompt(self, conversation: Conversation) -> str:
        """The text that the model continues with its answer."""
        return self._render(conversation, open_next_turn=True)

    def transcripts(self, conversation: Conversation) -> list[Transcript]:
        """Texts in which each answer follows just the prompt that it would be generated from.

        That is one text, unless the template rewrites earlier turns, as those that drop past reasoning do.
        """
        transcripts: list[Transcript] = []
        for turn in answer_turns(conversation):
            prompt = self.prompt(conversation.before(turn))
            text = prompt + self._answer(conversation.before(turn + 1), prompt)
            continues = transcripts and prompt.startswith(transcripts[-1].text)
            earlier_answers = transcripts.pop().answers if continues else []
            transcripts.append(Transcript(text, [*earlier_answers, (len(prompt), len(text))]))
        return transcripts

    def _answer(self, conversation: Conversation, prompt: str) -> str:
        """What the model should write after the prompt: the last message, up to the end of its turn."""
        whole = self._render(conversation, open_next_turn=False)
        if not whole.startswith(prompt):
            if conversation.messages[-1].get("tool_calls"):
                raise Refused(f"{conversation.place}: the chat template does not write this call after its prompt.")
            return conversation.messages[-1]["content"] + self._before_end_of_turn + self.end_of_turn
        written = whole.removeprefix(prompt)
        answer, found, _ = written.rpartition(self.end_of_turn)
        return (answer if found else written.rstrip()) + self.end_of_turn

    def _render(self, conversation: Conversation, open_next_turn: bool) -> str:
        try:
            return self.tokenizer.apply_chat_template(
                conversation.messages, tools=conversation.tools, add_generation_prompt=open_next_turn, tokenize=False
            )
        except Exception as error:  # a template may raise anything, as when the roles do not alternate
            raise Refused(f"{conversation.place}: the chat template refuses this conversation: {error}") from None
