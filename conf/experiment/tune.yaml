# @package _global_
# `logitlab tune`: linear terms along the ridge and lasso paths, then splines, then interactions.
defaults:
  - override /optimizer: newton

model: {alpha: auto}
features: {codes: true}
select: {prefer_linear: true}
sweep:
  # Each spline and interaction learns its own regularization, which makes the lasso redundant.
  skip: [[features.basis=spline, model.l1_ratio=1], [features.basis=linear, features.pairs=auto]]

hydra:
  mode: MULTIRUN
  sweeper:
    params:
      features.basis: linear,spline
      features.pairs: 0,auto
      model.l1_ratio: 0,1
