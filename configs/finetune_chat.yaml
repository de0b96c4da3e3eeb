# Fine-tune a language model on conversations, or on prompts and answers, with LoRA. Give data.path.
defaults:
  - data: chat
  - model: huggingface
  - schedule: linear

recipe: chat  # sets the micro-batch size from the samples' length, and a lower rate if lora.rank=0
model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct
lora:
  rank: 8
  alpha: 16
data:
  batch_size: 8
optim:
  lr: 2e-4
  weight_decay: 0
train:
  epochs: 2
  clip_norm: 1
  log_every: 10
