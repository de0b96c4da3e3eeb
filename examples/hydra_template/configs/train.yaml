# A project laid out for Hydra: this file only chooses, and each folder beside it holds the options of one group.
#
#   trainer fit config=train
#   trainer fit config=train experiment=deep model/activation=relu
#   trainer sweep config=train model.width=16,64
defaults:
  - _self_
  - data: spirals
  - model: perceptron
  - optim: default
  - train: default
  - paths: default
  - hydra: default
  - experiment: null        # an experiment's keys win over everything above
  - optional local: default # settings for this machine alone, if there is such a file
  - debug: null

task_name: spirals  # a key of this project's own, used in hydra/default.yaml
seed: 7
