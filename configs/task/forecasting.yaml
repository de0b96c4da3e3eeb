# The next stretch of a series.
_target_: trainer.tasks.forecasting.Forecasting
