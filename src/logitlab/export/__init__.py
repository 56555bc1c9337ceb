"""Export a saved model in a form that runs without logitlab: a directory, SQL or ONNX."""
