# @package _global_
# The pass/fail exercise. The features are standardized, since a learning rate of 0.01
# overshoots on raw scores of 40 to 90.
defaults:
  - override /dataset: exam
  - override /model: logistic
  - override /optimizer: sgd

model: {alpha: 0.0, init: normal, threshold: 0.5}
optimizer: {lr: 0.01, steps: 10000, batch_size: null, log_every: 200}
features: {scale: true}
split: {test: 0.0, folds: 0}
registry: {name: exam-exercise}
show_rows: true
