# torch.optim.Adafactor
_target_: torch.optim.Adafactor
