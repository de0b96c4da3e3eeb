"""Language models and tokenizers in the hub's layout, small enough to make in each test."""

import json
from pathlib import Path

import tokenizers
import transformers

CHATML = (
    "{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content }}<|end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)
SPECIAL = ["<pad>", "</s>", "<s>", "<|start|>", "<|end|>", "<unk>"]
COLOURS = {"sky": "blue", "grass": "green", "snow": "very white", "coal": "as black as night"}
_CORPUS = [
    f"user assistant system User: Assistant: what is {thing}? it is {colour}" for thing, colour in COLOURS.items()
]


def make_tokenizer(kind="bytes", template=None, ends_texts=False):
    """`bytes` is GPT-2's kind, `pieces` Llama's and T5's, and `words` BERT's."""
    models, splitters, trainers = tokenizers.models, tokenizers.pre_tokenizers, tokenizers.trainers
    options = {"special_tokens": SPECIAL, "show_progress": False}
    if kind == "words":
        inner = tokenizers.Tokenizer(models.WordLevel(unk_token="<unk>"))
        inner.pre_tokenizer = splitters.Whitespace()
        trainer = trainers.WordLevelTrainer(**options)
    else:
        inner = tokenizers.Tokenizer(models.BPE(unk_token="<unk>"))
        if kind == "bytes":
            inner.pre_tokenizer, inner.decoder = splitters.ByteLevel(False), tokenizers.decoders.ByteLevel()
            alphabet = splitters.ByteLevel.alphabet()
        else:
            inner.pre_tokenizer = splitters.Metaspace(prepend_scheme="first")
            inner.decoder = tokenizers.decoders.Metaspace(prepend_scheme="first")
            alphabet = [chr(code) for code in (10, *range(33, 127))]
        trainer = trainers.BpeTrainer(initial_alphabet=alphabet, **options)
    inner.train_from_iterator(_CORPUS, trainer)
    if ends_texts:
        inner.post_processor = tokenizers.processors.TemplateProcessing("$A </s>", special_tokens=[("</s>", 1)])
    names = {"pad_token": "<pad>", "eos_token": "</s>", "bos_token": "<s>"}
    return transformers.PreTrainedTokenizerFast(tokenizer_object=inner, chat_template=template, **names)


def make_model(folder, family="llama", tokenizer=None, **settings):
    """`family` is a model_type. The vocabulary is padded beyond the tokenizer's, as it often is."""
    tokenizer = tokenizer or make_tokenizer(
        template=None if family in ("t5", "bart") else CHATML, ends_texts=family == "t5"
    )
    sizes = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "intermediate_size": 48}
    sizes |= {"max_position_embeddings": 96, "num_key_value_heads": 2, "head_dim": 8, "initializer_range": 0.2}
    if family == "t5":
        sizes = {"d_model": 32, "d_kv": 8, "d_ff": 48, "num_layers": 1, "num_heads": 4, "dropout_rate": 0.0}
        sizes["decoder_start_token_id"] = 0
    tokens = {"vocab_size": len(tokenizer) + 3, "pad_token_id": 0, "eos_token_id": 1, "bos_token_id": 2}
    config = transformers.AutoConfig.for_model(family, **sizes | tokens | settings)
    transformers.set_seed(0)
    loader = transformers.AutoModel if "bert" in family else language_model_class(config)
    loader.from_config(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return tokenizer


def language_model_class(config):
    return transformers.AutoModelForSeq2SeqLM if config.is_encoder_decoder else transformers.AutoModelForCausalLM


def turns(*texts):
    return [{"role": ("user", "assistant")[index % 2], "content": text} for index, text in enumerate(texts)]


def chats(count):
    """Conversations of one to three questions."""
    pairs = [(f"what is {thing}?", f"it is {colour}") for thing, colour in COLOURS.items()]
    asked = [[pairs[(index + turn) % 4] for turn in range(1 + index % 3)] for index in range(count)]
    return [turns(*(text for pair in conversation for text in pair)) for conversation in asked]


def write_lines(path, rows):
    Path(path).write_text("".join(json.dumps(row) + "\n" for row in rows))
