# Predict a column of a table. Give data.path and data.target.
defaults:
  - data: table
  - model: tabm
  - schedule: cosine

recipe: table  # sets the batch size and the length from the number of rows
optim:
  lr: 3e-3
schedule:
  warmup: 0.05
