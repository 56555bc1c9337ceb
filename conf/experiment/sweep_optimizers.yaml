# @package _global_
# SGD and Adam at four learning rates. Overlay the eight loss curves in MLflow to compare them.
hydra:
  mode: MULTIRUN
  sweeper:
    params:
      optimizer: sgd,adam
      optimizer.lr: 0.001,0.01,0.1,1
