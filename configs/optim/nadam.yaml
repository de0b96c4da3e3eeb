# torch.optim.NAdam
_target_: torch.optim.NAdam
