# Any torch layers, listed under model.layers.
_target_: trainer.models.sequential.Sequential
