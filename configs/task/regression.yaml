# One or several numbers for each sample.
_target_: trainer.tasks.regression.Regression
