# Forecast columns of a table in time order. Give data.path, and data.target unless it is every column.
defaults:
  - data: series
  - model: hybrid
  - schedule: cosine

recipe: series  # sets the batch size, the length and how much the model learns from the number of windows
optim:
  lr: 1e-3
