"""The train, publish and evaluate workflows, each of which reads from top to bottom."""
