# Times schedule.factor after each schedule.every epochs.
_target_: trainer.optim.schedules.Step
interval: epoch
