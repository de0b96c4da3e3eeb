# Running text for a language model, or documents with labels.
_target_: trainer.data.sources.text.Text
