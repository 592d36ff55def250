"""Finds the rare passages of its training replies that a model repeats word for word.

    survey = survey_of_corpus(corpus)               survey.py     which words are rare, and which replies riskiest
    probes = choose_probes(survey, model, budget)   probes.py     as many of those as the budget allows
    old = recall(load(before), probes)              recall.py     one forward pass; one model is in memory at a time
    new = recall(load(after), probes)
    figures, passages = findings(probes, old, new)  passages.py

describing.py puts those into lines. Passages hold people's words, and are only ever printed. Figures hold none.
"""
