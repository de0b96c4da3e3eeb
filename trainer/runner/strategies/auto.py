"""Choose the strategy for a run."""

from torch import nn

from trainer.runner.runner import Runner
from trainer.runner.strategies.allreduce import AllReduce
from trainer.runner.strategies.strategy import Strategy


def build_strategy(runner: Runner, module: nn.Module) -> Strategy:
    return Strategy(runner, module) if runner.group.size == 1 else AllReduce(runner, module)
