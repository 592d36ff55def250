"""`megaplato finetune`: from dialogue files and a model to a trained run, with no settings needed.

flow.py      the steps: import, prepare, train and report
fitting.py   the batch size, rate and length that suit the corpus
report.py    whose replies are learnt, and what has changed
"""
