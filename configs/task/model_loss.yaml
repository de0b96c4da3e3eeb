# The model takes each field by keyword, and returns its own loss.
_target_: trainer.tasks.model_loss.ModelLoss
