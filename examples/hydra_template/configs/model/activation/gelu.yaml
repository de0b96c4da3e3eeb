_target_: torch.nn.GELU
_partial_: true
