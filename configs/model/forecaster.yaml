# A linear forecaster on normalised windows, for series.
_target_: trainer.models.forecaster.Forecaster
