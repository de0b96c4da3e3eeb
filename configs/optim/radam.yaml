# torch.optim.RAdam
_target_: torch.optim.RAdam
