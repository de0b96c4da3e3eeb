# The next token of a text.
_target_: trainer.tasks.language_model.LanguageModel
