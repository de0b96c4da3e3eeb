"""A word-level LSTM language model that carries its hidden state from each batch to the next."""

import re
from collections import Counter
from pydoc_data.topics import topics

import torch
from torch import nn
from torch.nn import functional as F

import trainer


def word_ids(vocabulary):
    """The help text that ships with Python. Words that are not among the commonest become 0."""
    words = re.findall(r"[a-z]+", " ".join(topics.values()).lower())
    ids = {word: number for number, (word, _) in enumerate(Counter(words).most_common(vocabulary - 1), start=1)}
    return torch.tensor([ids.get(word, 0) for word in words])


class Windows(torch.utils.data.IterableDataset):
    """Batches of [time, column], in which each column goes on where it stopped. Only a stream keeps its order."""

    def __init__(self, vocabulary, part, columns=20, length=35):
        ids = word_ids(vocabulary)
        ids = ids[int(part[0] * len(ids)) : int(part[1] * len(ids))]
        self.columns = ids[: len(ids) // columns * columns].view(columns, -1).T
        self.length = length

    def __iter__(self):
        windows = zip(self.columns[:-1].split(self.length), self.columns[1:].split(self.length), strict=True)
        for number, (words, next_words) in enumerate(windows):
            yield {"words": words, "is_first": torch.tensor(number == 0)}, next_words


class WordLstm(nn.Module):
    def __init__(self, vocabulary, width=64, dropout=0.2):
        super().__init__()
        self.embedding = nn.Embedding(vocabulary, width)
        self.lstm = nn.LSTM(width, width)
        self.dropout = nn.Dropout(dropout)
        self.scores = nn.Linear(width, vocabulary)
        self.scores.weight = nn.init.uniform_(self.embedding.weight, -0.1, 0.1)

    def forward(self, words, hidden=None):
        outputs, hidden = self.lstm(self.dropout(self.embedding(words)), hidden)
        return self.scores(self.dropout(outputs)), hidden


class CarriedState(trainer.Task):
    def __init__(self):
        self.hidden = {}  # one for training and one for evaluation, which may come in the middle of an epoch

    def compute_loss(self, model, batch):
        mode = "training" if self.training else "evaluation"
        scores, hidden = model(batch.input["words"], None if batch.input["is_first"] else self.hidden[mode])
        self.hidden[mode] = tuple(state.detach() for state in hidden)
        return F.cross_entropy(scores.flatten(0, 1), batch.target.flatten())

    def state_dict(self):
        """Saved in each checkpoint, so that a run resumes exactly in the middle of the text."""
        return self.hidden

    def load_state_dict(self, state):
        self.hidden = state
