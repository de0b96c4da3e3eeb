# Learn from the run in task.teacher as well as from the labels.
_target_: trainer.inference.distillation.Distillation
