"""Text itself: messages, tokenizers and Chinese."""
