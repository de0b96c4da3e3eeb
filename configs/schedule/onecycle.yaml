# Up to the rate, then down to nothing.
_target_: trainer.optim.schedules.OneCycle
