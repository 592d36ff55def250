"""Chat templates. A model's real Jinja template is rendered by transformers, and nothing else is assumed of it.

template.py     renders a dialogue, and finds what the model writes in reply to a prompt
constraints.py  fits a dialogue to a template that is strict about roles
encoding.py     from a rendering to ids, in which a token that a user typed stays text
writing.py      the Jinja that megaplato adds: fixed defaults, and the speakers of a group
"""
