# torch.optim.RMSprop
_target_: torch.optim.RMSprop
