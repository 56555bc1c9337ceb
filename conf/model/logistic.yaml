# One sigmoid for two classes, normalized one-vs-rest for more.
name: logistic
