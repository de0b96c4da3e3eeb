# torch.optim.SGD
_target_: torch.optim.SGD
