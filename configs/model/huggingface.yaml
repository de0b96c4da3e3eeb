# A pretrained image or text model, by model.name or folder.
_target_: trainer.models.huggingface.HuggingFace
