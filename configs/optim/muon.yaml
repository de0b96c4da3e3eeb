# torch.optim.Muon for hidden matrices, and AdamW for the rest.
_target_: torch.optim.Muon
adjust_lr_fn: match_rms_adamw  # so that one rate suits both
