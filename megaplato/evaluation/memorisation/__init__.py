"""Finds the rare passages of the training replies that a model has memorised and repeats word for word.

    survey = survey_of_corpus(corpus)               survey.py        finds the rare words and the riskiest replies
    probes = choose_probes(survey, model, budget)   probes.py        takes as many of those as the budget allows
    old = score_words(load(before), probes)         word_scores.py   one forward pass, with one model loaded at a time
    new = score_words(load(after), probes)
    figures, passages = findings(probes, old, new)  passages.py      decides what counts as memorised

describing.py formats the results. Passages hold users' text, and are only ever printed. Figures hold only numbers.
"""
