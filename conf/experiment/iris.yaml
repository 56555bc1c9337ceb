# @package _global_
# The Keras exercise: batch size 1, with a 20% validation set for the learning curve.
defaults:
  - override /dataset: iris
  - override /model: softmax
  - override /optimizer: adam

model: {alpha: 0.0, init: glorot}
optimizer: {lr: 0.001, epochs: 200, batch_size: 1}
features: {scale: false}
split: {test: 0.0, folds: 0, validation: 0.2}
registry: {name: iris-exercise}
