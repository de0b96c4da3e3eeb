# A class for each sample, token or pixel, or several labels.
_target_: trainer.tasks.classification.Classification
