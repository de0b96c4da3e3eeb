"""model=huggingface: its shortcuts against transformers' plain route, and what it will not load."""

import json
from functools import partial
from pathlib import Path

import pytest
import torch
import transformers
from packaging.version import Version
from tiny_language_models import language_model_class, make_model, make_tokenizer
from torch.nn.functional import cross_entropy

from trainer.data.batch import Padded
from trainer.data.encoders.text import DocumentEncoder
from trainer.errors import Refused
from trainer.models import output_layer
from trainer.models.huggingface import HuggingFace
from trainer.schema import Field, Schema

LENGTHS = (3, 70, 9, 20, 1, 40)
NO_DROPOUT = dict.fromkeys(("attn_pdrop", "embd_pdrop", "resid_pdrop", "dropout"), 0.0)
# Each family with its settings, and whether it can pack.
LANGUAGE_MODELS = {
    "llama": ({"tie_word_embeddings": True}, True),
    "gpt2": (NO_DROPOUT, True),
    "mistral": ({"sliding_window": 16}, True),
    "gemma2": ({"final_logit_softcapping": 1.0, "attn_logit_softcapping": None}, False),
    "granite": ({"logits_scaling": 3.0}, True),
    "lfm2": ({"layer_types": ["conv", "full_attention"]}, False),  # its convolution reaches into the sample before
    "bloom": ({}, False),
    "t5": ({}, False),
    "bart": ({"decoder_layers": 1, "decoder_attention_heads": 4, "encoder_ffn_dim": 8, "decoder_ffn_dim": 8}, False),
}


def tokens_field(vocab_size):
    return Field(("length",), (None,), "int64", vocab_size=vocab_size)


def random_tokens(lengths):
    generator = torch.Generator().manual_seed(0)
    return [torch.randint(6, 200, (length,), generator=generator) for length in lengths]


def gradients(model):
    return {name: parameter.grad for name, parameter in model.named_parameters() if parameter.grad is not None}


@pytest.mark.parametrize("family", LANGUAGE_MODELS)
def test_the_packed_and_chunked_loss_is_that_of_each_sample_alone(tmp_path, monkeypatch, family):
    monkeypatch.setattr(output_layer, "_LOGITS_AT_ONCE_ON_CPU", 0)
    monkeypatch.setattr(output_layer, "_FEWEST_TOKENS_AT_ONCE", 16)
    settings, packs = LANGUAGE_MODELS[family]
    make_model(tmp_path, family, **settings)
    config = transformers.AutoConfig.from_pretrained(tmp_path)
    plain = language_model_class(config).from_pretrained(tmp_path)
    field = tokens_field(config.vocab_size)
    ours = HuggingFace(Schema({"input": field}, field), config.vocab_size, str(tmp_path)).eval()

    inputs = random_tokens(LENGTHS)
    labels = [row.flip(0).masked_fill(torch.arange(len(row)) < len(row) // 3, -100) for row in inputs]
    expected = 0
    for row, wanted in zip(inputs, labels, strict=True):
        answer = {"labels": wanted[None]} if config.is_encoder_decoder else {}
        expected += cross_entropy(plain(input_ids=row[None], **answer).logits[0], wanted, reduction="sum")
    scored = []

    def token_loss(logits, wanted):
        scored.append(len(logits))
        return cross_entropy(logits, wanted, reduction="sum")

    loss = ours(*Padded.of(inputs), torch.nn.utils.rnn.pad_sequence(labels, True, -100), token_loss)
    (loss / 100).backward()
    (expected / 100).backward()
    torch.testing.assert_close(loss, expected)
    torch.testing.assert_close(gradients(ours.backbone.model), gradients(plain), rtol=1e-3, atol=1e-5)
    assert max(scored) == 16 and sum(scored) == sum(int((row >= 0).sum()) for row in labels)
    if Version(transformers.__version__) >= Version("5.27"):  # which families can be packed differs in older ones
        assert ours.backbone.packs == packs


@pytest.mark.parametrize("family", ["bloom", "t5"])
def test_a_micro_batch_is_padded_only_to_its_own_longest(tmp_path, family):
    make_model(tmp_path, family)
    field, lengths = tokens_field(200), set()
    ours = HuggingFace(Schema({"input": field}, field), 200, str(tmp_path)).eval()
    for module in ours.modules():
        if isinstance(module, torch.nn.Linear):
            module.register_forward_pre_hook(lambda _, given: lengths.add(given[0].shape[-2]))
    tokens, mask = Padded.of(random_tokens([3, 9, 70]))
    labels = tokens.masked_fill(~mask, -100)

    def loss(rows):
        return ours(tokens[rows], mask[rows], labels[rows], partial(cross_entropy, reduction="sum"))

    short = loss([0, 1])
    assert max(lengths) == 3 + 9  # the output layer's tokens
    torch.testing.assert_close(short + loss([2]), loss([0, 1, 2]))


@pytest.mark.parametrize("family", ["bert", "roberta", "distilbert"])
def test_documents_are_packed_and_give_what_each_gives_alone(tmp_path, family):
    make_model(tmp_path, family)
    plain = transformers.AutoModel.from_pretrained(tmp_path)
    schema = Schema({"input": tokens_field(200)}, Field((), (), "int64", classes=("a", "b")))
    ours, shapes = HuggingFace(schema, 2, str(tmp_path)).eval(), []
    ours.backbone.model.get_input_embeddings().register_forward_pre_hook(lambda _, given: shapes.append(given[0].shape))
    documents = random_tokens(LENGTHS)
    expected = torch.cat([plain(input_ids=row[None]).last_hidden_state.mean(1) for row in documents])
    torch.testing.assert_close(ours(*Padded.of(documents)), ours.head(expected), rtol=1e-4, atol=1e-5)
    assert shapes == [(1, sum(LENGTHS))]


def test_a_document_that_is_cut_keeps_its_end_mark_unless_its_run_is_older():
    tokenizer = make_tokenizer("words", ends_texts=True)
    record = {"target": tokens_field(2), "context": 3, "subwords": json.loads(tokenizer.backend_tokenizer.to_str())}
    for options, cut in (({"keeps_end_marks": True}, "it is </s>"), ({}, "it is very")):
        rows = DocumentEncoder(**record, **options).encode(["it is very white", "blue"]).sequences()
        assert [tokenizer.decode(row) for row in rows] == [cut, "blue </s>"]


def test_a_document_of_very_long_tokens_counts_as_cut():
    subwords = json.loads(make_tokenizer("words").backend_tokenizer.to_str())
    encoder = DocumentEncoder(target=tokens_field(2), context=3, subwords=subwords)
    assert encoder.tokenize(["x" * 500 + " is blue", "is blue"])[2] == 1


def test_a_config_cannot_name_code_to_fetch(tmp_path, monkeypatch):
    make_model(tmp_path)
    fetched, field = [], tokens_field(200)
    monkeypatch.setattr(transformers.integrations.hub_kernels, "get_kernel", lambda name, **_: fetched.append(name))
    config = json.loads(Path(tmp_path, "config.json").read_text())

    def load(**changes):
        Path(tmp_path, "config.json").write_text(json.dumps(config | changes))
        return HuggingFace(Schema({"input": field}, field), 200, str(tmp_path)).backbone.model

    for key in ("attn_implementation", "_attn_implementation"):
        assert not load(**{key: "kernels-community/flash-attn2"}).use_kernels
    assert fetched == []
    with pytest.raises(Refused, match="never run"):
        load(model_type="mine", auto_map={"AutoModelForCausalLM": "mine.Model"})
    with pytest.raises(Refused, match="quantized"):
        load(quantization_config={"quant_method": "mxfp4"})
