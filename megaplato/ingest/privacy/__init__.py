"""Redacts personal data (PII) from the messages, so that a model is not trained on it.

`pii` finds it in one text, with the help of `numbers`, `passwords` and `keys`. `searching` finds it in all messages,
and `replacing` decides what takes the place of each value: a mask such as [phone], or one of `surrogates`. `masking`
then replaces the texts that the user names.
"""
