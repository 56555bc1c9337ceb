# Adam, with Keras's default betas and epsilon.
name: adam
