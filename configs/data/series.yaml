# Windows over a table in time order.
_target_: trainer.data.sources.series.Series
