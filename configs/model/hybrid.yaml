# Seasonal smoothing with a learnt correction and the effects of other columns, for series.
_target_: trainer.models.hybrid.Hybrid
