"""The runner's primitives in a script of the user's own, for torchrun with three processes."""

import torch

from trainer.data.streams import collate
from trainer.runner.runner import Runner

runner = Runner.from_environment()
rank = runner.group.rank

torch.manual_seed(rank)
model = runner.replicate(torch.nn.Linear(2, 2))
torch.manual_seed(0)
assert torch.equal(model.weight, torch.nn.Linear(2, 2).weight)

for size, shares in ((7, [3, 2, 2]), (2, [1, 1, 0])):
    whole = collate([({"tokens": [1] * (index + 1), "name": str(index)}, float(index)) for index in range(size)])
    share = runner.scatter(whole if rank == 0 else None)
    assert len(share[1]) == len(share[0]["name"]) == len(share[0]["tokens"].mask) == shares[rank]
    again = runner.gather(share)
    assert again[0].pop("name") == whole[0].pop("name")
    torch.testing.assert_close(again, whole)
print("checked")
runner.group.close()
