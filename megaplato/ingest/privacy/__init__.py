"""Keeps private details out of what a model learns.

`details` finds them in one text, with the help of `numbers`, `passwords` and `keys`. `searching` finds them in all
messages, and `replacing` decides what takes the place of each: a mask such as [phone], or one of `stand_ins`.
`masking` then replaces the texts that the user names.
"""
