# Predict a column of a table. Give data.path and data.target.
defaults:
  - data: table
  - schedule: cosine

# The recipe sets the batch size and the length from the number of rows. Unless you choose a model, it puts model=blend
# in place of the class below for a table of 200 to 20,000 training rows.
recipe: table
model:
  _target_: model/tabm
optim:
  lr: 5e-3
schedule:
  warmup: 0.05
