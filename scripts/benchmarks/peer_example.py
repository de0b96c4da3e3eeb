"""One epoch of the recipe in PyTorch's MNIST example: its layer sizes, Adadelta, batch 64, then the test set."""

import digits
import torch
from torch import nn
from torch.utils.data import ConcatDataset, DataLoader, TensorDataset

model = nn.Sequential(
    *(nn.Conv2d(1, 32, 3), nn.ReLU(), nn.Conv2d(32, 64, 3), nn.ReLU(), nn.MaxPool2d(2), nn.Dropout(0.25)),
    *(nn.Flatten(), nn.Linear(9216, 128), nn.ReLU(), nn.Dropout(0.5), nn.Linear(128, 10)),
)
optimizer = torch.optim.Adadelta(model.parameters())
for x, y in DataLoader(ConcatDataset([TensorDataset(*digits.tensors(s)) for s in ("train", "val")]), 64, shuffle=True):
    optimizer.zero_grad()
    nn.functional.cross_entropy(model(x), y).backward()
    optimizer.step()
with torch.no_grad():
    hits = sum((model.eval()(x).argmax(1) == y).sum().item() for x, y in digits.loader("test", 0))
print("accuracy", hits / 10_000)
