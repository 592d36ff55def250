"""Compares two models: on predicting the held-out replies, on their style of writing, and on general questions.

    tasks = choose_tasks(entries, [before, after])       tasks.py       reads no weights
    old = run_tasks(load(before), tasks[0])              results.py     one model is in memory at a time
    new = run_tasks(load(after), tasks[1])
    figures = compare(old, new)                          figures.py     numbers alone, as JSON
    lines = describe(figures)                            describing.py

Tasks and results hold users' text. Figures, and the lines that describe them, hold none.
"""
