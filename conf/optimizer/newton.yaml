# Newton's method, run to convergence. lr, steps, epochs, batch_size and log_every do not apply.
name: newton
