# torch.optim.Adadelta
_target_: torch.optim.Adadelta
