# Times schedule.factor whenever train.monitor stalls.
_target_: trainer.optim.schedules.Plateau
