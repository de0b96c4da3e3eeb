# torch.optim.Adamax
_target_: torch.optim.Adamax
