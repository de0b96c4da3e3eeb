"""config=finetune_chat and lora.*, through the real command, against transformers and peft used by hand."""

import shutil
from pathlib import Path

import peft
import pytest
import safetensors.torch
import torch
import transformers
from harness import Run, assert_close_runs, assert_equal_runs
from samples import read_csv, write_csv, write_documents, write_images
from tiny_language_models import COLOURS, chats, make_model, turns, write_lines
from torch.nn.functional import cross_entropy

import trainer
from trainer.inference.generation import generate
from trainer.inference.huggingface_export import export_folder
from trainer.tasks.sampling import Sampling

CHAT = "config=finetune_chat model.name=tiny data.path=train.jsonl data.val_path=val.jsonl optim.lr=0.01"


@pytest.fixture
def tokenizer(cli):
    write_lines("train.jsonl", [{"messages": messages} for messages in chats(8)])
    write_lines("val.jsonl", [{"messages": messages} for messages in chats(3)])
    return make_model("tiny", tie_word_embeddings=True)


def fit(name, *options):
    """In this process, which has imported transformers already. Each command spends seconds on that."""
    trainer.fit(None, *" ".join(options).split(), f"run.dir={name}", "runner.threads=1", quiet=True)
    return Run(name)


def loss_by_hand(model, tokenizer, conversations):
    """The mean over the tokens of every answer, each from a pass of its own."""
    losses = []
    for messages in conversations:
        for turn in range(1, len(messages), 2):
            prompt = tokenizer.apply_chat_template(messages[:turn], add_generation_prompt=True, return_dict=False)
            answer = tokenizer.encode(messages[turn]["content"] + "<|end|>")
            logits = model(torch.tensor([prompt + answer[:-1]])).logits[0, len(prompt) - 1 :]
            losses.append(cross_entropy(logits, torch.tensor(answer), reduction="none"))
    return torch.cat(losses).mean()


def test_lora_trains_as_a_loop_with_peft_does_and_exports_to_the_same_scores(cli, tokenizer):
    run = cli.fit("run", CHAT, "optim=sgd optim.lr=0.5 schedule=constant train.steps=3 train.micro_batch_size=3")
    assert all(".lora_" in name for name in run.weights()) and len(run.weights()) == 2 * 7 * 2

    start = fit("start", CHAT, "optim.lr=0 train.steps=1").weights()
    settings = peft.LoraConfig(r=8, lora_alpha=16, target_modules="all-linear")
    model = peft.get_peft_model(transformers.AutoModelForCausalLM.from_pretrained("tiny"), settings).base_model.model
    model.load_state_dict({name.removeprefix("backbone.model."): value for name, value in start.items()}, strict=False)
    adapters = {f"backbone.model.{name}": value for name, value in model.named_parameters() if value.requires_grad}
    optimizer = torch.optim.SGD(adapters.values(), 0.5)
    for _ in range(3):
        optimizer.zero_grad()
        loss_by_hand(model, tokenizer, chats(8)).backward()
        torch.nn.utils.clip_grad_norm_(adapters.values(), 1)
        optimizer.step()
    torch.testing.assert_close(run.weights(), adapters, rtol=1e-3, atol=1e-5)

    export_folder(trainer.load("run"), "peft", Path("exported"))
    adapted = peft.AutoPeftModelForCausalLM.from_pretrained("exported")
    cli("export run format=huggingface out=exported")
    assert not Path("exported/adapter_config.json").exists()
    merged = transformers.AutoModelForCausalLM.from_pretrained("exported")
    for opened in (adapted, merged):
        loss = loss_by_hand(opened, transformers.AutoTokenizer.from_pretrained("exported"), chats(3))
        assert loss.item() == pytest.approx(run.metrics["val/loss"], rel=1e-4)
    with pytest.raises(trainer.Refused, match="not an earlier export"):
        export_folder(trainer.load("run"), "huggingface", Path("tiny"))

    make_model("tiny", tie_word_embeddings=True, initializer_range=0.1)
    with pytest.raises(trainer.Refused, match="not those that this run's adapters were trained on"):
        trainer.load("run")


def test_resuming_is_exact_and_replicas_are_close(cli, tokenizer):
    short = f"{CHAT} data.batch_size=5 train.log_every=1"
    whole = fit("whole", short, "lora.dropout=0.1 runner.precision=bf16")
    paused = fit("paused", short, "lora.dropout=0.1 runner.precision=bf16 train.stop_at=3")
    fit("paused", short, "lora.dropout=0.1 runner.precision=bf16 run.resume=true")
    assert_equal_runs(whole, paused)
    plain = f"{short} optim=sgd optim.lr=0.1 optim.fused=false"
    sharded = cli.fit("two", plain, "runner.replicas=2 runner.strategy=fsdp train.micro_batch_size=2 train.stop_at=1")
    cli("resume two runner.strategy=ddp")
    assert_close_runs(fit("one", plain), sharded)


@pytest.mark.parametrize("family", ["llama", "t5"])
def test_a_fully_trained_model_answers_with_its_base_gone(cli, family):
    make_model("tiny", family)
    pairs = [(f"what is {thing}?", f"it is {colour}") for thing, colour in COLOURS.items()]
    write_csv("pairs.csv", pairs, ["asked", "told"])
    data = "data.path=pairs.csv data.val_path=pairs.csv data.prompt=asked data.target=told"
    length = "optim.lr=0.02 train.steps=60 train.eval_every=60 train.stop_at=59 train.show_generations=2"
    run = fit("run", "config=finetune_chat model.name=tiny lora.rank=0", data, length)
    shutil.rmtree("tiny")
    job = cli("resume run")
    assert "it is green" in job.out + job.err and run.metrics["val/accuracy"] == 1

    Path("prompts.txt").write_text("".join(f"{question}\n" for question, _ in pairs))
    write_lines("chats.jsonl", [{"messages": turns(*pair)} for pair in pairs])
    cli("predict run pairs.csv prompts.txt chats.jsonl out=answers.csv")
    assert [(row["prompt"], row["prediction"]) for row in read_csv("answers.csv")] == pairs * 3

    trained, sampling = trainer.load("run"), Sampling(length=9, temperature=3.0, seed=4)
    together = generate(trained, [question for question, _ in pairs], sampling)
    assert together[1:2] == generate(trained, [{"asked": pairs[1][0]}], sampling) != [pairs[1][1]]
    if family == "llama":
        assert cli("predict run", ["prompt=what is coal?"]).out == "it is as black as night\n"
        with pytest.raises(trainer.Refused, match="the model takes 96"):
            generate(trained, ["sky " * 100], sampling)


def test_adapters_on_images_and_documents_train_with_the_head(cli, tiny_pretrained):
    write_images("pictures")
    write_documents("documents")
    images = "config=finetune_images data.path=pictures model.name=tiny_images optim.lr=0.05"
    text = "config=finetune_text data.path=documents model.name=tiny_text optim.lr=0.02 train.epochs=8"
    for name, options in (("images", images), ("text", f"{text} lora.match=[query,value]")):
        run = fit(name, options, "lora.rank=2")
        trained = {key: value for key, value in run.weights().items() if key.endswith("weight")}
        assert {key for key in trained if ".lora_" not in key} == {"head.weight"}
        assert all(value.any() for value in trained.values()) and run.metrics["test/accuracy"] == 1
    assert len(trained) == 5

    expected = trainer.load("text")("documents/sad/0.txt")
    export_folder(trainer.load("text"), "huggingface", Path("exported"))
    tokens = transformers.AutoTokenizer.from_pretrained("exported")("day 0 was so grim", return_tensors="pt")
    features = transformers.AutoModel.from_pretrained("exported")(**tokens).last_hidden_state.mean(1)
    logits = torch.nn.functional.linear(features, **safetensors.torch.load_file("exported/head.safetensors"))
    torch.testing.assert_close(logits, expected, rtol=1e-4, atol=1e-4)


OWN = """
from torch import nn

def net():
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(4, 2, 16, dropout=0.0, batch_first=True), 1)
    return nn.Sequential(nn.Linear(8, 8), nn.Unflatten(1, (2, 4)), encoder, nn.Flatten(), nn.Linear(8, 3))
"""


def test_adapters_on_your_own_model_outlive_the_run_that_gave_their_base(cli):
    Path("adapted.py").write_text(OWN)
    own = "data.path=blobs.npz model._target_=adapted.net optim.lr=0.02 train.epochs=1"
    base = fit("base", own).weights()
    options = "model.weights=base lora.rank=2 seed=1 train.epochs=2"
    run = fit("run", own, options, "train.stop_at=5")
    shutil.rmtree("base")
    fit("run", own, options, "run.resume=true")
    assert {name for name in run.weights() if ".lora_" not in name} == {"4.weight", "4.bias"}

    adapters = run.weights([path.name for path in run.checkpoints].index(f"step-{run.result['best_step']:08d}"))
    expected = base | {name: adapters[name] for name in ("4.weight", "4.bias")}
    for layer in ("0", "2.layers.0.linear1", "2.layers.0.linear2"):
        change = adapters[f"{layer}.lora_B.default.weight"] @ adapters[f"{layer}.lora_A.default.weight"]
        expected[f"{layer}.weight"] = base[f"{layer}.weight"] + 2 * change
    cli("export run out=merged.safetensors")
    torch.testing.assert_close(safetensors.torch.load_file("merged.safetensors"), expected)

    # Whether it goes on from the adapters or from the merged weights, a later run starts at the same scores.
    for name, options in (("same", "model.weights=run lora.rank=2"), ("merged", "model.weights=merged.safetensors")):
        later = fit(name, own, options, "optim.lr=0")
        assert later.metrics["test/loss"] == pytest.approx(run.metrics["test/loss"], 1e-4)
    for options, told in (
        ("model.weights=run", "Set lora.rank=2"),
        ("lora.rank=2 lora.match=[fc]", "matches no layer"),
    ):
        with pytest.raises(trainer.Refused, match=told):
            fit("refused", own, options)


COPYING = """
import torch
from transformers import GPT2Config, GPT2LMHeadModel

def data(shift=0, hidden=0):
    tokens = torch.randint(50, (64, 13), generator=torch.Generator().manual_seed(0))
    labels = tokens[:, shift : shift + 12].masked_fill(torch.arange(12) < hidden, -100)
    return torch.utils.data.TensorDataset(tokens[:, :12], labels)

def net():
    return GPT2LMHeadModel(GPT2Config(vocab_size=50, n_positions=12, n_embd=8, n_layer=1, n_head=2))
"""


def test_labels_that_would_teach_a_causal_model_to_copy_are_refused(cli):
    Path("copying.py").write_text(COPYING)
    own = "train.steps=1 data=custom data.train._target_=copying.data model._target_=copying.net task.output=logits"
    for options in ("task=language_model", "task=language_model data.train.hidden=5", "task=auto"):
        with pytest.raises(trainer.Refused, match="task=model_loss"):
            fit("refused", own, options)
    fit("shifted", own, "task=language_model data.train.shift=1")
