# Conversations, or prompts with their answers, for a language model.
_target_: trainer.data.sources.chat.Chat
