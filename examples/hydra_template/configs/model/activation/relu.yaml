_target_: torch.nn.ReLU
_partial_: true
