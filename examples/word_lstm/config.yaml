# trainer fit config=examples/word_lstm/config.yaml
defaults:
  - data: custom
  - optim: sgd
  - schedule: plateau

vocabulary: 1000
data:
  batched: true
  train: {_target_: word_lstm.Windows, vocabulary: "${vocabulary}", part: [0, 0.9]}
  val: {_target_: word_lstm.Windows, vocabulary: "${vocabulary}", part: [0.9, 1], columns: 10}
model: {_target_: word_lstm.WordLstm, vocabulary: "${vocabulary}"}
task: {_target_: word_lstm.CarriedState}
optim:
  lr: 20
schedule:
  patience: 0
  factor: 0.25
train:
  epochs: 6
  clip_norm: 0.25
run:
  name: word_lstm
