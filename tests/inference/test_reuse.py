"""Fine-tuning and export."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from harness import assert_close_runs, assert_equal_runs
from samples import people, read_csv, write_csv, write_documents, write_images, write_series

import trainer

UNMOVED = "optim=sgd optim.lr=0 train.steps=1"


def test_a_run_or_a_file_is_the_start_and_other_classes_get_a_new_head(cli):
    first = cli.fit("first", "config=blobs.yaml train.epochs=1")
    file = first.checkpoints[-1] / "model.safetensors"
    for name, source in (("from_run", "first"), ("from_file", file)):
        torch.testing.assert_close(
            cli.fit(name, "config=blobs.yaml", UNMOVED, f"model.weights={source}").weights(), first.weights()
        )
    x, y = np.load("blobs.npz").values()
    for name, labels in (("fewer", y % 2), ("renamed", np.array(["a", "b", "c"])[y])):
        np.savez("other.npz", x=x, y=labels)
        weights = cli.fit(name, "config=blobs.yaml data.path=other.npz model.weights=first", UNMOVED).weights()
        assert (
            "Loaded 2 of the model's 4 tensors" in cli.jobs[-1].out
            and "New: head.weight, head.bias" in cli.jobs[-1].out
        )
        assert torch.equal(weights["body.0.weight"], first.weights()["body.0.weight"])
    assert "nothing in" in cli.refused("fit config=blobs.yaml model=mlp model.weights=first")


def test_fine_tuning_keeps_the_earlier_preprocessing_and_resumes_without_the_earlier_run(cli):
    write_csv("a.csv", people())
    write_csv("b.csv", people(200)[120:])
    options = "config=table data.target=outcome train.steps=9"
    first = cli.fit("first", options, "data.path=a.csv")
    whole = cli.fit("whole", options, "data.path=b.csv model.weights=first")
    paused = cli.fit("paused", options, "data.path=b.csv model.weights=first train.stop_at=4")
    assert (
        json.loads(Path("whole/preprocessing.json").read_text())["features"]
        == json.loads(Path("first/preprocessing.json").read_text())["features"]
    )
    first.path.rename("gone")
    cli("resume paused")
    assert_equal_runs(whole, paused)


def test_a_frozen_backbone_runs_once_and_gives_the_same_training(cli):
    Path("parts.py").write_text(
        "from torch import nn\n"
        "class Counted(nn.Sequential):\n"
        "    def forward(self, x):\n"
        "        print(len(x), file=open('calls', 'a'))\n"
        "        return super().forward(x)\n"
        "class Net(nn.Module):\n"
        "    def __init__(self, hooked=False):\n"
        "        super().__init__()\n"
        "        self.backbone, self.head = Counted(nn.Linear(8, 9), nn.BatchNorm1d(9), nn.Dropout()), "
        "nn.Linear(9, 3)\n"
        "        if hooked:\n"
        "            self.backbone.register_forward_hook(lambda *_: None)\n"
        "    def forward(self, x):\n"
        "        return self.head(self.backbone(x))\n"
    )
    options = "config=blobs.yaml model._target_=parts.Net optim.freeze=[backbone] train.epochs=5"
    once = cli.fit("once", options)
    assert "computed once" in cli.jobs[-1].out and sum(map(int, Path("calls").read_text().split())) < 250 + 60
    assert_close_runs(once, cli.fit("always", options, "model.hooked=true"))
    assert "computed once" not in cli.jobs[-1].out


def test_hugging_face_models_bring_their_preprocessing(cli, tiny_pretrained):
    import transformers
    from PIL import Image

    write_images("pictures")
    run = cli.fit("run", "config=finetune_images data.path=pictures model.name=tiny_images optim.lr=0.1")
    assert "height=16, width=16" in cli.jobs[-1].out and "computed once" in cli.jobs[-1].out
    cli("predict run pictures/red/0.png out=p.csv")
    pixels = torch.tensor(np.array(Image.open("pictures/red/0.png").resize((16, 16), 2))).permute(2, 0, 1)[None] / 255
    features = transformers.AutoModel.from_pretrained("tiny_images")((pixels - 0.4) / 0.2).pooler_output.flatten(1)
    by_hand = trainer.load(run.path).model.head(features).softmax(1)[0, 1]
    assert float(read_csv("p.csv")[0]["probability_red"]) == pytest.approx(by_hand.item(), abs=1e-4)

    write_documents("documents")
    text = cli.fit("text", "config=finetune_text data.path=documents model.name=tiny_text optim.lr=0.01 train.epochs=8")
    assert text.metrics["test/accuracy"] == 1
    assert "takes pixel_values" in cli.refused(
        "fit config=finetune_text data.path=documents model.name=tiny_images data.tokenizer=char"
    )


# Run where this package cannot be imported.
CONSUMER = """
import json, sys
import numpy as np
sys.modules["trainer"] = None
path, description, arrays = sys.argv[1], json.load(open("out/m.json")), np.load("inputs.npz")
inputs = {name: arrays[name] for name in description["inputs"]}
if path.endswith("onnx"):
    import onnxruntime
    output = onnxruntime.InferenceSession(path).run(None, inputs)[0]
else:
    import safetensors.torch, torch
    if path.endswith("pt2"):
        model = torch.export.load(path).module()
    else:
        nn = torch.nn
        model = nn.Sequential(nn.Linear(8, 256), nn.ReLU(), nn.Identity(), nn.Linear(256, 3))
        model.load_state_dict(safetensors.torch.load_file(path))
    output = model(*map(torch.from_numpy, inputs.values())).detach().numpy()
meaning = description["output"]
if meaning.get("activation") == "softmax":
    output = np.exp(output) / np.exp(output).sum(-1, keepdims=True)
np.save("output.npy", output * meaning.get("multiply_by", 1) + meaning.get("then_add", 0))
"""
EXPORTED = {
    "recurrent": ("config=images data.path=pictures model=recurrent", "pictures/red/1.png", "pt2 onnx"),
    "arrays": ("config=blobs.yaml model=mlp train.ema=0.9", "blobs.npz", "safetensors pt2 onnx"),
    "table": ("config=table data.path=t.csv data.target=height", "t.csv", "onnx"),
    "images": ("config=images data.path=pictures", "pictures/red/1.png", "pt2 onnx"),
    "documents": ("config=text model=transformer data.path=documents", "documents/sad", "pt2 onnx"),
    "series": ("config=series data.path=s.csv data.target=load", "s.csv", "pt2 onnx"),
}


@pytest.mark.parametrize(("options", "file", "formats"), EXPORTED.values(), ids=EXPORTED)
def test_an_exported_model_loads_without_the_package_and_matches_predict(cli, options, file, formats):
    write_csv("t.csv", people())
    write_images("pictures")
    write_documents("documents")
    write_series("s.csv")
    cli.fit("run", options, "train.steps=10")
    cli(f"predict run {file} out=p.csv")
    rows = read_csv("p.csv")
    predicted = [
        [float(row[name]) for name in [key for key in row if "probability" in key] or ["prediction"]] for row in rows
    ]
    trained = trainer.load("run")
    source, request = trained.source()
    (piece,) = source.unlabelled([Path(file).absolute()], trained.schema, trained.encoder, request)
    given = piece.batch.input
    given = {"input": given.values, "input_mask": given.mask} if isinstance(given, tuple) else given
    np.savez("inputs.npz", **(given if isinstance(given, dict) else {"input": given}))
    for kind in formats.split():
        cli(f"export run format={kind} out=out/m.{kind}")
        subprocess.run([sys.executable, "-c", CONSUMER, f"out/m.{kind}"], check=True)
        np.testing.assert_allclose(np.load("output.npy").reshape(len(rows), -1), predicted, rtol=1e-3, atol=1e-5)
    assert "belongs to the run" in cli.refused("export run out=run/result.onnx")
