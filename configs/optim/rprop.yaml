# torch.optim.Rprop
_target_: torch.optim.Rprop
