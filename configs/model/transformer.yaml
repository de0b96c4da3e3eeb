# A causal language model, or an encoder of any sequence.
_target_: trainer.models.transformer.Transformer
