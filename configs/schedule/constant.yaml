# The same rate throughout.
_target_: trainer.optim.schedules.Constant
