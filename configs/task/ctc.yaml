# A sequence of labels that is not aligned with the input.
_target_: trainer.tasks.ctc.Ctc
