# Multinomial logistic regression: a coefficient vector for each class, even for two classes.
name: softmax
