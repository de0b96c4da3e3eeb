# Fine-tune a pretrained text model on labelled documents. Give data.path.
defaults:
  - data: text
  - model: huggingface
  - schedule: linear

model:
  name: sentence-transformers/all-MiniLM-L6-v2
data:
  batch_size: 16
optim:
  lr: 1e-4
schedule:
  warmup: 0.1
train:
  epochs: 2
  clip_norm: 1
