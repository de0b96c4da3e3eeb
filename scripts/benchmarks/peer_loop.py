"""A hand-written loop: `peer_loop.py MODEL EPOCHS WORKERS` with a stock DataLoader, or `... expert`, tuned."""

import ctypes
import sys

import digits
import nets
import torch
from torch.nn.functional import cross_entropy

name, epochs, expert = sys.argv[1], int(sys.argv[2]), sys.argv[3] == "expert"
torch.manual_seed(0)
model = getattr(nets, name)()

if expert:
    torch.set_flush_denormal(True)
    ctypes.CDLL(None).mallopt(-3, 32 << 20)  # glibc's mmap threshold
    ctypes.CDLL(None).mallopt(-1, 256 << 20)  # and its trim threshold
    model = model.to(memory_format=torch.channels_last)
    resident = {split: digits.tensors(split) for split in ("train", "val", "test")}

    def batches(split):
        x, y = resident[split]
        if split != "train":
            return zip(x.split(digits.EVAL_BATCH_SIZE), y.split(digits.EVAL_BATCH_SIZE), strict=True)
        return ((x.index_select(0, rows), y[rows]) for rows in torch.randperm(len(x)).split(digits.BATCH_SIZE))

else:
    batches = {split: digits.loader(split, int(sys.argv[3])) for split in ("train", "val", "test")}.get


@torch.no_grad()
def evaluate(split):
    model.eval()
    loss = hits = count = 0
    for x, y in batches(split):
        scores = model(x)
        loss, hits, count = (
            loss + cross_entropy(scores, y, reduction="sum"),
            hits + (scores.argmax(1) == y).sum(),
            count + len(y),
        )
    return loss.item() / count, hits.item() / count


optimizer = torch.optim.AdamW(model.parameters(), 1e-3, fused=expert or None)
best = float("inf")
for epoch in range(epochs):
    model.train()
    for step, (x, y) in enumerate(batches("train")):
        optimizer.zero_grad()
        loss = cross_entropy(model(x), y)
        loss.backward()
        optimizer.step()
        if step % 50 == 0:
            print("loss", loss.item())
    loss, _ = evaluate("val")
    torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, f"out/{epoch}.pt")
    if loss < best:
        best, best_epoch = loss, epoch
model.load_state_dict(torch.load(f"out/{best_epoch}.pt")["model"])
print("accuracy", evaluate("test")[1])
