"""Handles text itself: messages, tokenizers, chat templates and Chinese."""
