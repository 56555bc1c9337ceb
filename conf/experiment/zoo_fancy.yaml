# @package _global_
# The zoo exercise, followed by the prediction for every row.
defaults:
  - zoo
  - _self_

optimizer: {steps: 2000, log_every: 100}
registry: {name: zoo-fancy-exercise}
show_rows: true
