# torch.optim.ASGD
_target_: torch.optim.ASGD
