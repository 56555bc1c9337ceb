# Stochastic gradient descent, without momentum.
name: sgd
