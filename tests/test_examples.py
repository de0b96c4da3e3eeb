"""Each of examples/ learns, and most are shown to take the steps of a hand-written loop."""

import runpy

import numpy as np
import pytest
import torch
from harness import ROOT, Run, assert_close_runs, assert_equal_runs
from PIL import Image
from torch.nn import functional as F

import trainer
from trainer.seeding import derive


def config(name):
    return f"config={ROOT}/examples/{name}/config.yaml"


def source(name):
    return runpy.run_path(str(ROOT / f"examples/{name}/{name}.py"))


def same_image(copies):
    """Data in which the order of the samples cannot matter, and the keys to train on it."""
    image = torch.rand(1, 28, 28, generator=torch.Generator().manual_seed(0))
    np.savez("images.npz", x=image.expand(copies, 1, 28, 28), y=np.arange(copies) % 2)
    keys = "data=arrays data.path=images.npz data.val_fraction=0 data.test_fraction=0 train.log_every=1 train.steps=4"
    return image.expand(copies, 1, 28, 28), keys


def test_the_gan_learns_where_the_ink_goes(cli):
    options = "model.width=8 train.steps=150 data.batch_size=32 data.limit=2000 callbacks.samples.every=150"
    run = cli.fit("run", config("dcgan"), options)
    digits = np.array(Image.open(run.path / "samples-150.png")).reshape(8, 28, 8, 28).transpose(0, 2, 1, 3) / 255
    assert digits[..., :3, :].mean() < 0.15 and digits[..., 10:18, 10:18].mean() > 0.25  # both start at a half
    assert digits.std((0, 1)).max() > 0.1  # and they are not all one digit


def test_the_gan_takes_the_steps_of_a_hand_written_loop(cli):
    real, keys = same_image(6)
    run = cli.fit("run", config("dcgan"), keys, "model.width=4 optim.eps=0.001")
    torch.manual_seed(0)
    gan = source("dcgan")["Gan"](width=4)
    critic, generator = (
        torch.optim.Adam(net.parameters(), rate, betas=(0.5, 0.999), eps=0.001)
        for net, rate in ((gan.critic, 2e-4), (gan.generator, 1e-3))
    )
    for step in range(4):
        torch.manual_seed(derive(0, "step", step, 0))
        critic.zero_grad()
        fake = gan.generator(torch.randn(6, 64)).detach()
        (F.softplus(-gan.critic(real)).mean() + F.softplus(gan.critic(fake)).mean()).backward()
        critic.step()
        torch.manual_seed(derive(0, "step", step, 0) + 1)
        generator.zero_grad()
        F.softplus(-gan.critic(gan.generator(torch.randn(6, 64)))).mean().backward()
        generator.step()
    torch.testing.assert_close(run.weights(), gan.state_dict(), rtol=1e-4, atol=1e-5)


def test_simclr_learns_to_pair_views_and_sharpens_its_temperature(cli):
    run = cli.fit("run", config("simclr"), "data.limit=2560 train.epochs=5 train.micro_batch_size=128")
    assert run.metrics["test/accuracy"] > 0.05 and run.metrics["test/temperature"] < 0.2  # chance is 0.002


def test_simclr_takes_the_steps_of_a_hand_written_loop(cli):
    images, keys = same_image(12)
    run = cli.fit("run", config("simclr"), keys, "optim=sgd optim.lr=0.05 schedule=constant")
    torch.manual_seed(0)
    simclr = source("simclr")
    model, task = simclr["encoder"](), simclr["Contrastive"]()
    optimizer = torch.optim.SGD([*model.parameters(), task.log_temperature], 0.05)
    for step in range(4):
        torch.manual_seed(derive(0, "step", step, 0))
        embeddings = F.normalize(torch.cat([model(task.view(images)), model(task.view(images))]))
        scores = (embeddings @ embeddings.T / task.log_temperature.exp()).masked_fill(torch.eye(24) > 0, -torch.inf)
        optimizer.zero_grad()
        F.cross_entropy(scores, torch.arange(24).roll(12)).backward()
        optimizer.step()
    torch.testing.assert_close(run.weights(), model.state_dict(), rtol=1e-4, atol=1e-5)
    assert run.weights(part="task_tensors")["log_temperature"].item() == pytest.approx(task.log_temperature.item())


def test_moco_takes_the_steps_of_a_hand_written_loop_that_drops_its_last_batch(cli):
    images, keys = same_image(19)
    options = f"{config('moco')} {keys} data.batch_size=8 model.width=8 model.queue_size=16 schedule=constant"
    assert "last batch has 3 samples" in cli.refused("fit", options, "data.drop_last=false")
    run = cli.fit("run", options)
    torch.manual_seed(0)
    model = source("moco")["Moco"](width=8, queue_size=16)
    optimizer = torch.optim.SGD(model.encoder.parameters(), 0.03, momentum=0.9)
    for step in range(4):
        torch.manual_seed(derive(0, "step", step, 0))
        scores = model(*(images[:8] + 0.5 * torch.randn(8, 1, 28, 28) for _ in range(2))) / 0.2
        optimizer.zero_grad()
        F.cross_entropy(scores, torch.zeros(8, dtype=torch.long)).backward()
        optimizer.step()
    torch.testing.assert_close(run.weights(), model.state_dict(), rtol=1e-4, atol=1e-5)


def test_the_word_lstm_carries_its_state_as_a_hand_written_loop_does_also_across_a_resume(cli):
    options = f"{config('word_lstm')} vocabulary=50 model.dropout=0 optim.lr=2 data.limit=4 train.epochs=2"
    run = cli.fit("run", options)
    resumed = cli.fit("resumed", options, "train.stop_at=6")
    cli("resume resumed")
    assert_equal_runs(run, resumed)
    torch.manual_seed(0)
    example = source("word_lstm")
    model, batches = example["WordLstm"](50, dropout=0), list(example["Windows"](50, (0, 0.9)))[:4]
    optimizer = torch.optim.SGD(model.parameters(), 2)
    for _ in range(2):
        hidden = None
        for inputs, next_words in batches:
            scores, hidden = model(inputs["words"], hidden and [state.detach() for state in hidden])
            optimizer.zero_grad()
            F.cross_entropy(scores.permute(0, 2, 1), next_words).backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 0.25)
            optimizer.step()
    torch.testing.assert_close(run.weights(), model.state_dict(), rtol=1e-4, atol=1e-5)


def test_the_diffusion_model_draws_points_on_the_ring(cli):
    cli.fit("run", config("diffusion"))
    torch.manual_seed(0)
    points = trainer.load("run").model.sample(500)
    assert (points.norm(dim=1) - 2).abs().median() < 0.15 and points.mean(0).norm() < 0.5


def test_the_multi_task_model_learns_both_and_is_the_same_on_two_replicas(cli):
    run = cli.fit("run", config("multi_task"))
    assert run.metrics["val/accuracy"] > 0.97 and run.metrics["val/height"] < 0.05  # the heights' variance is 1
    short = f"{config('multi_task')} train.steps=6"
    assert_close_runs(cli.fit("one", short), cli.fit("two", short, "runner.replicas=2"))


def test_the_hugging_face_model_learns_to_count_and_its_tokens_weigh_alike(cli):
    cli(f"fit {config('model_loss')} run.dir=run train.micro_batch_size=20")
    assert Run("run").metrics["val/accuracy"] > 0.99
    samples = runpy.run_path(str(ROOT / "examples/model_loss/counting.py"))["sequences"](200, seed=1)
    model, total, count = trainer.load("run").model, 0, 0
    for tokens in (sample["input_ids"] for sample in samples):
        total += F.cross_entropy(model(tokens[None]).logits[0, :-1], tokens[1:], reduction="sum").item()
        count += len(tokens) - 1
    assert Run("run").metrics["val/loss"] == pytest.approx(total / count, rel=1e-4)
