# torch.optim.AdamW
_target_: torch.optim.AdamW
