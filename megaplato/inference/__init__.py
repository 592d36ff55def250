"""Replies from a trained model. Nothing here imports DeepSpeed."""
