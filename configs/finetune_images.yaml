# A new head on a frozen pretrained image model. Give data.path; optim.freeze=[] trains all of it.
defaults:
  - data: images
  - model: huggingface
  - schedule: cosine

recipe: pretrained
model:
  name: microsoft/resnet-50
optim:
  lr: 3e-3
  freeze: [backbone]
