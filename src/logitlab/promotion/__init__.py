"""Verify a saved model, and apply the promotion rules that choose the champion."""
