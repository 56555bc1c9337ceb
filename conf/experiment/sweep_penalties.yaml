# @package _global_
# Ridge, elastic net and lasso at four regularization strengths, each a separate Newton run.
defaults:
  - override /optimizer: newton

hydra:
  mode: MULTIRUN
  sweeper:
    params:
      model.l1_ratio: 0,0.5,1
      model.alpha: 0.0001,0.001,0.01,0.1
