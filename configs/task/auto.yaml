# Classification or regression, inferred from the target.
_target_: trainer.tasks.auto.Auto
