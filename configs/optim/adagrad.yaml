# torch.optim.Adagrad
_target_: torch.optim.Adagrad
