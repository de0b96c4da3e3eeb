"""What a person would write for one job on one input: `peer_plain.py VERB KIND PATH SCALE`.

It checks nothing and reads one clean format. Tables go through pandas, and images through Pillow's reduced decoding.
"""

import pickle
import sys
from pathlib import Path

import nets
import numpy as np
import torch
from torch.nn.functional import cross_entropy, mse_loss
from torch.utils.data import DataLoader, TensorDataset, random_split

verb, kind, path, scale = sys.argv[1], sys.argv[2], Path(sys.argv[3]), float(sys.argv[4])
STATE = Path("out/plain.pickle")
fitted = {} if verb in ("check", "fit") else pickle.loads(STATE.read_bytes())


def table():
    import pandas

    read = {".parquet": pandas.read_parquet, ".jsonl": lambda file: pandas.read_json(file, lines=True)}
    frame = pandas.concat(read.get(file.suffix, pandas.read_csv)(file) for file in sorted(path.glob("*")) or [path])
    y, values = torch.tensor(frame.pop("y").to_numpy()), frame.select_dtypes("number")
    mean, spread = fitted.setdefault("moments", (values.mean(), values.std()))
    parts = [torch.tensor(((values - mean) / spread).to_numpy(np.float32))]
    for name in frame.columns.difference(values.columns):
        commonest = fitted.setdefault(name, frame[name].value_counts().index[:256])
        parts.append(torch.tensor(commonest.get_indexer(frame[name]))[:, None] == torch.arange(len(commonest)))
    x = torch.cat(parts, 1)
    return TensorDataset(x, y), ("small_mlp", x.shape[1], 2)


def labelled():
    files = sorted(path.glob("*/*"))
    return files, torch.tensor([file.parent.name == "b" for file in files]).long()


def images():
    from PIL import Image, ImageOps

    def decode(file):
        image = Image.open(file)
        size = (min(96, image.width),) * 2
        image.draft("RGB", size)
        return np.asarray(ImageOps.fit(image.convert("RGB"), size))

    files, y = labelled()
    x = torch.from_numpy(np.stack(list(map(decode, files)))).permute(0, 3, 1, 2) / 255
    return TensorDataset(x, y), ("small_cnn", 2)


def documents():
    from tokenizers import ByteLevelBPETokenizer

    files, y = labelled()
    texts = [file.read_text()[:8_192] for file in files]
    if "tokenizer" not in fitted:
        fitted["tokenizer"] = ByteLevelBPETokenizer()
        fitted["tokenizer"].train_from_iterator(texts, 4_096, show_progress=False)
    fitted["tokenizer"].enable_truncation(256)
    fitted["tokenizer"].enable_padding()
    encoded = fitted["tokenizer"].encode_batch(texts)
    tokens, mask = (torch.tensor([getattr(text, name) for text in encoded]) for name in ("ids", "attention_mask"))
    return TensorDataset(tokens, mask, y), ("Bag", 4_096, 2)


def text():
    codes = np.frombuffer(path.read_bytes(), np.uint8)
    seen = np.bincount(codes) > 0
    windows = torch.from_numpy((seen.cumsum() - 1)[codes]).unfold(0, 65, 64)
    return TensorDataset(windows[:, :-1], windows[:, 1:]), ("bigram", int(seen.sum()))


def series():
    import pandas

    frame = pandas.read_csv(path, parse_dates=["when"], index_col="when").sort_index()
    windows = torch.tensor(((frame - frame.mean()) / frame.std()).to_numpy(np.float32)).unfold(0, 28, 1)
    return TensorDataset(windows[..., :24], windows[:, 0, 24:]), ("flat_mlp", 24 * frame.shape[1], 4)


def arrays():
    x, y = map(torch.from_numpy, np.load(path).values())
    return TensorDataset(x, y), ("small_mlp", x.shape[1], 2)


def custom():
    return nets.Samples(path), ("small_mlp", 16, 2)


def large():
    return arrays()[0], ("large_mlp", 16, 2, 500 * scale)


def loss(output, y):
    return mse_loss(output, y) if y.is_floating_point() else cross_entropy(output.flatten(0, -2), y.flatten())


@torch.no_grad()
def outputs(samples):
    pairs = [(model.eval()(*x), y) for *x, y in DataLoader(samples, 1_024)]
    return [torch.cat(parts) for parts in zip(*pairs, strict=True)]


if verb != "export":
    dataset, fitted["model"] = globals()[kind]()
    train, val, test = random_split(dataset, [0.8, 0.1, 0.1], torch.Generator().manual_seed(0))
model = getattr(nets, fitted["model"][0])(*fitted["model"][1:])
if verb not in ("check", "fit"):
    model.load_state_dict(torch.load("out/plain.pt"))

if verb in ("check", "fit", "resume"):
    optimizer = torch.optim.AdamW(model.parameters())
    if verb == "resume":
        optimizer.load_state_dict(torch.load("out/plain-optimizer.pt"))
    for *x, y in DataLoader(train, 256, shuffle=True):
        optimizer.zero_grad()
        loss(model(*x), y).backward()
        if verb == "check":
            sys.exit()
        optimizer.step()
    print(loss(*outputs(val)), loss(*outputs(test)))
    torch.save(model.state_dict(), "out/plain.pt")
    torch.save(optimizer.state_dict(), "out/plain-optimizer.pt")
    STATE.write_bytes(pickle.dumps(fitted))
elif verb == "eval":
    print(loss(*outputs(test)))
elif verb == "predict" and kind == "text":
    tokens = [0]
    for _ in range(300):
        tokens.append(int(torch.multinomial(model(torch.tensor(tokens[-1])).softmax(0), 1)))
elif verb == "predict":
    scores = outputs([dataset[-1]] if kind == "series" else dataset)[0].softmax(1)
    np.savetxt("out/plain.csv", np.column_stack([scores.argmax(1), scores]), "%.7g", ",")
elif verb == "export":
    from safetensors.torch import save_model

    save_model(model, "out/plain.safetensors")
elif verb == "report":
    from matplotlib import pyplot

    scores, y = outputs(val)
    for index, axes in enumerate(pyplot.subplots(2, 3)[1].flat):
        axes.plot(scores.flatten()[index * 100 : index * 100 + 100])
    pyplot.savefig("out/plain.svg")
