# Fully connected layers, for any input of a fixed size.
_target_: trainer.models.mlp.Mlp
