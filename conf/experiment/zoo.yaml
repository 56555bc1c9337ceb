# @package _global_
# The textbook softmax exercise: all rows, unscaled features, no regularization, and full-batch
# gradient descent.
defaults:
  - override /dataset: zoo
  - override /model: softmax
  - override /optimizer: sgd

model: {alpha: 0.0, init: normal}
optimizer: {lr: 0.01, steps: 3000, batch_size: null, log_every: 300}
features: {scale: false}
split: {test: 0.0, folds: 0}
registry: {name: zoo-exercise}
