"""MNIST as the peers read it, from the npz files that compare.py writes to the working directory."""

import numpy as np
import torch
from torch.utils.data import DataLoader, TensorDataset

BATCH_SIZE, EVAL_BATCH_SIZE = 64, 256


def tensors(split):
    arrays = np.load(f"{split}.npz")
    return torch.from_numpy(arrays["x"]).float().div_(255), torch.from_numpy(arrays["y"]).long()


def loader(split, workers):
    training = split == "train"
    size = BATCH_SIZE if training else EVAL_BATCH_SIZE
    return DataLoader(
        TensorDataset(*tensors(split)), size, training, num_workers=workers, persistent_workers=workers > 0
    )
