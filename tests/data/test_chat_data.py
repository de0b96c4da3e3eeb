"""data=chat: the layouts that it reads, and which tokens carry the loss."""

import json
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet
import pytest
import samples
from hypothesis import given, settings
from hypothesis import strategies as st
from tiny_language_models import CHATML, make_model, make_tokenizer, turns, write_lines

from trainer.data.encoders.chat import ChatEncoder
from trainer.data.readers.conversations import Conversation
from trainer.data.sources.chat import Chat
from trainer.errors import Refused

INST = (  # no mark for the assistant's turn, and a space before the answer
    "{{ bos_token }}{% for m in messages %}{% if m.role == 'user' %}[INST] {{ m.content }} [/INST]"
    "{% else %} {{ m.content }}{{ eos_token }}{% endif %}{% endfor %}"
)
CLOSED = CHATML + "{% if not add_generation_prompt %}{{ eos_token }}{% endif %}"  # as Phi-3's
FORGETFUL = CHATML.replace("m.content", "m.content if loop.last else m.content.split('|')[-1]")  # as Qwen3's
THINKING = CHATML.replace("assistant\n", "assistant\nthink:")  # its prompt is not the start of a finished turn


def encoder_of(folder, tokenizer, context=96, **config):
    tokenizer.save_pretrained(folder)
    Path(folder, "config.json").write_text(json.dumps(config))
    return ChatEncoder.of_model(str(folder), context)


def by_hand(tokenizer, *pieces):
    """Tokens and their marks, from pieces of text that are not an answer, then an answer, and so on."""
    ends = [
        len(tokenizer.encode("".join(pieces[: count + 1]), add_special_tokens=False)) for count in range(len(pieces))
    ]
    marks = [next(index for index, end in enumerate(ends) if place < end) % 2 == 1 for place in range(ends[-1])]
    return tokenizer.encode("".join(pieces), add_special_tokens=False), marks


def encoded(encoder, messages):
    return [(sample.tokens.tolist(), sample.is_answer.tolist()) for sample in encoder.samples([Conversation(messages)])]


@pytest.mark.parametrize("kind", ["bytes", "pieces", "words"])
@pytest.mark.parametrize("template", [CHATML, CLOSED, INST, None], ids=["chatml", "closed", "inst", "plain"])
def test_the_loss_covers_every_answer_with_its_end_and_nothing_else(tmp_path, kind, template):
    tokenizer = make_tokenizer(kind, template)
    encoder = encoder_of(tmp_path, tokenizer, context=500)
    texts = st.lists(st.sampled_from(["sky", "is blue", "assistant", "é€", "what?"]), min_size=1, max_size=3).map(
        " ".join
    )

    @settings(max_examples=10)
    @given(st.lists(st.tuples(texts, texts), min_size=1, max_size=3))
    def check(pairs):
        first, later, answer = {
            CHATML: ("", "\n", ("<|start|>user\n{}<|end|>\n<|start|>assistant\n", "{}<|end|>")),
            INST: ("<s>", "", ("[INST] {} [/INST]", " {}</s>")),
            None: ("<s>", "\n", ("User: {}\nAssistant:", " {}</s>")),
        }[CHATML if template == CLOSED else template]
        pieces = []
        for question, reply in pairs:
            pieces += [(later if pieces else first) + answer[0].format(question), answer[1].format(reply)]
        assert encoded(encoder, turns(*sum(pairs, ()))) == [by_hand(tokenizer, *pieces)]

    check()


def test_each_answer_follows_the_prompt_that_it_would_be_generated_from(tmp_path):
    messages, asking = turns("sky", "hm|blue", "coal", "so|black"), "<|start|>user\n{}<|end|>\n<|start|>assistant\n"
    tokenizer = make_tokenizer(template=FORGETFUL)
    assert encoded(encoder_of(tmp_path, tokenizer), messages) == [
        by_hand(tokenizer, asking.format("sky"), "hm|blue<|end|>"),
        by_hand(tokenizer, asking.format("sky") + "blue<|end|>\n" + asking.format("coal"), "so|black<|end|>"),
    ]
    tokenizer = make_tokenizer(template=THINKING)
    expected = by_hand(tokenizer, asking.format("sky") + "think:", "blue<|end|>")
    assert encoded(encoder_of(tmp_path, tokenizer), turns("sky", "blue")) == [expected]


def test_an_encoder_decoder_gets_a_sample_for_each_answer_and_keeps_its_end_marks(tmp_path):
    tokenizer = make_tokenizer("words", ends_texts=True)
    encoder = encoder_of(tmp_path, tokenizer, context=5, is_encoder_decoder=True)
    found = encoded(encoder, turns("sky", "blue", "what is coal", "it is as black as night"))
    assert [(tokenizer.decode(tokens), sum(marks)) for tokens, marks in found] == [
        ("sky </s> blue </s>", 2),
        ("User : sky Assistant </s> it is as black </s>", 5),
    ]


PAIRS = [("what is sky?", "None"), ('say "é", then\nstop', "4")]
LAYOUTS = {
    "messages.jsonl": [{"messages": turns(*pair)} for pair in PAIRS],
    "sharegpt.json": [
        {"conversations": [{"from": "human", "value": q}, {"from": "gpt", "value": a}]} for q, a in PAIRS
    ],
    "parts.jsonl": [{"messages": turns([{"type": "text", "text": q}], a)} for q, a in PAIRS],
    "lists.jsonl": [{"prompt": turns(q), "completion": turns(q, a)[1:]} for q, a in PAIRS],
    "alpaca.json": [{"instruction": q, "input": "", "output": a} for q, a in PAIRS],
    "numbers.jsonl": [{"Question": q, "Answer": int(a) if a.isdigit() else a} for q, a in PAIRS],
    "indented.jsonl": [{"messages": [{"role": " User ", "content": q}, turns(q, a)[1]]} for q, a in PAIRS],
    "lists.csv": [{"prompt": json.dumps(turns(q), indent=1), "completion": a} for q, a in PAIRS],
    "pairs.csv": [{"prompt": q, "completion": a} for q, a in PAIRS],
    "messages.csv": [{"id": 1, "messages": json.dumps(turns(*pair))} for pair in PAIRS],
    "messages.parquet": [{"messages": turns(*pair)} for pair in PAIRS],
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_every_layout_gives_the_same_conversations(tmp_path, name):
    path, rows = tmp_path / name, LAYOUTS[name]
    if path.suffix == ".csv":
        samples.write_csv(path, [row.values() for row in rows], list(rows[0]), encoding="utf-8-sig")
    elif path.suffix == ".parquet":
        pyarrow.parquet.write_table(pa.Table.from_pylist(rows), path)
    elif path.suffix == ".json" or path.stem == "indented":
        path.write_text(json.dumps(rows, indent=1, ensure_ascii=False), encoding="utf-16")
    else:
        write_lines(path, rows)
    assert list(Chat().read([path])) == [Conversation(turns(*pair)) for pair in PAIRS]


def test_an_instruction_keeps_its_input_and_its_system_prompt(tmp_path):
    write_lines(tmp_path / "a.jsonl", [{"system": "Be brief", "instruction": "Add", "input": "1 2", "output": "3"}])
    (conversation,) = Chat().read([tmp_path / "a.jsonl"])
    assert conversation.messages == [{"role": "system", "content": "Be brief"}, *turns("Add\n\n1 2", "3")]


@pytest.mark.parametrize(
    ("row", "columns", "asked"),
    [
        ({"instruction": "Negate", "input": 0, "output": "0"}, {}, "Negate\n\n0"),
        ({"question": "Who?", "context": "Ann ran.", "answer": "0"}, {}, "Who?\n\nAnn ran."),
        ({"question": "Who?", "context": "Ann ran.", "answer": "0"}, {"prompt": "question"}, "Who?"),
        ({"input": "Ask", "question": "0"}, {"target": "question"}, "Ask"),
        ({"instruction": "Quote", "context": "0"}, {"target": "context"}, "Quote"),
        (
            {"instruction": "Add", "input": "1", "prompt": "Add 1: 0", "output": "0"},
            {"prompt": "instruction"},
            "Add\n\n1",
        ),
    ],
)
def test_what_a_prompt_is_about_follows_it_unless_that_is_the_answer(tmp_path, row, columns, asked):
    write_lines(tmp_path / "a.jsonl", [row])
    assert list(Chat(**columns).read([tmp_path / "a.jsonl"])) == [Conversation(turns(asked, "0"))]


@pytest.mark.parametrize(
    ("line", "told"),
    [
        ('{"messages": [', "is not JSON"),
        ("3", "not a JSON object"),
        ('{"messages": []}', "list of messages"),
        ('{"messages": ["hi"]}', "a role and a content"),
        ('{"messages": [{"role": "asistant", "content": "hi"}]}', "'asistant'"),
        ('{"messages": [{"role": "user", "text": "hi"}]}', "no `content`"),
        ('{"messages": [{"role": "user", "content": [{"type": "image"}]}]}', "other than text"),
        ('{"prompt": "a", "instruction": "b", "output": "c"}', "prompt and instruction. Say which"),
        ('{"prompt": "a", "response": "b", "answer": "c"}', "response and answer. Say which"),
        ("""{"prompt": "[{'role': 'user', 'content': 'a'}]", "output": "b"}""", "is not JSON"),
        ('{"q": "a", "a": "b"}', "data.prompt and data.target"),
    ],
)
def test_a_bad_row_is_named_by_its_line(tmp_path, line, told):
    (tmp_path / "a.jsonl").write_text(f'{{"prompt": "a", "completion": "b"}}\n\n{line}\n')
    with pytest.raises(Refused, match=f"a.jsonl, line 3.*{told}"):
        list(Chat().read([tmp_path / "a.jsonl"]))


def test_what_is_cut_or_left_out_is_counted_and_named(cli):
    make_model("tiny")
    rows = [("sky", "blue"), ("sky", "blue " * 200), ("sky " * 200, "blue"), ("sky", " "), (None, "black")]
    rows += [("coal", "black")]
    write_lines("a.jsonl", [{"q": question, "a": answer} for question, answer in rows])
    check = "check config=finetune_chat model.name=tiny data.path=a.jsonl data.prompt=q data.target=a"
    job = cli(check, "data.context=1000")
    told = " ".join((job.out + job.err).split())
    assert "the model takes at most 96 tokens" in told
    assert "1 of 6 conversations are cut to 96 tokens (data.context): a.jsonl, line 2." in told
    assert "no answer begins within 96 tokens (data.context): a.jsonl, line 3." in told
    assert "since they have no prompt or no answer: a.jsonl, line 4; a.jsonl, line 5." in told
    assert "no answer to learn from" in cli.refused(check, "data.context=3")
