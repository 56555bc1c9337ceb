# The path on all rows and on each fold, with held-out log loss, on two cores.
suppressMessages({library(glmnet); library(parallel)})
arguments <- commandArgs(TRUE)
directory <- arguments[1]
read_doubles <- function(name) {
  path <- file.path(directory, name)
  readBin(path, "double", file.size(path) / 8)
}
y <- factor(read_doubles("y")); fold <- read_doubles("fold"); alphas <- read_doubles("alphas")
x <- if (file.exists(file.path(directory, "i"))) {
  sparseMatrix(i = read_doubles("i") + 1, j = read_doubles("j") + 1, x = read_doubles("x"))
} else matrix(read_doubles("x"), nrow = length(y))
family <- if (nlevels(y) == 2) "binomial" else "multinomial"
cat("ready\n")

start_time <- proc.time()[["elapsed"]]
fits <- mclapply(-1:max(fold), function(validation_fold) {
  is_validation <- fold == validation_fold
  fit <- glmnet(x[!is_validation, ], y[!is_validation], family, alpha = as.numeric(arguments[2]), lambda = alphas,
                standardize = FALSE, thresh = as.numeric(arguments[3]))
  if (validation_fold < 0) return(fit)
  response <- predict(fit, x[is_validation, ], s = alphas, type = "response")
  labels <- as.integer(y[is_validation])
  sapply(seq_along(alphas), function(index) {
    probabilities <- if (family == "binomial") cbind(1 - response[, index], response[, index]) else response[, , index]
    -sum(log(probabilities[cbind(seq_along(labels), labels)]))
  })
}, mc.cores = 2, mc.preschedule = FALSE)
best_alpha <- alphas[which.min(Reduce(`+`, fits[-1]))]
seconds <- proc.time()[["elapsed"]] - start_time

coefficients <- coef(fits[[1]], s = best_alpha)
coefficients <- if (is.list(coefficients)) unlist(lapply(coefficients, as.vector)) else as.vector(coefficients)
writeBin(c(seconds, best_alpha, coefficients), file.path(directory, "result"))
