# Half a cosine down to schedule.final times the rate.
_target_: trainer.optim.schedules.Cosine
