# Logistic regression for two classes, softmax regression for more.
name: auto
