"""The config schema, its composition by Hydra, and the expansion of a sweep into trials."""
