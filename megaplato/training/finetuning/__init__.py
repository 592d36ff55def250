"""`megaplato finetune`: from dialogue files and a model to a trained run, with no settings needed.

flow.py           the steps: import, prepare, train and report
method.py         all weights or LoRA, by what fits; comparing.py says the same for `plan --from`
importing.py      the starting model, if it is Hugging Face's
inputs.py         the files and options that the corpus is made from
corpus.py         prepares that corpus, or checks that the run's own is still the one that is meant
unrecorded.py     that check for a run that has no record of its inputs
settings.py       the fixed settings, which take the place of an experiment
system_prompt.py  chooses data.system
replay.py         the starting model's own answers to the general prompts in prompts/, which are trained on too
fitting.py        the batch size, learning rate and length that suit the corpus
targets.py        what it logs about the replies before it trains
report.py         the report at the end, with its advice; answers.py words its questions
measuring.py      runs the starting model and the trained one for that; examples.py has the replies that are shown
"""
