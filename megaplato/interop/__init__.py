"""Other projects' models."""
