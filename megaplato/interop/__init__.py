"""Reads and writes other projects' models.

Each importer returns a `StoredModel`: a spec, a tokenizer, and a function that reads one parameter by megaplato's
name for it. The importers write nothing.

    knover.py           PLATO-2 and PLATO-XL, with knover_options.py and paddle.py
    hugging_face.py     the registry of Hugging Face families: bert.py, gpt2.py and llama.py
    wrapping.py         any other causal model that transformers has
    peft_adapter.py     PEFT's folder
    family.py           what a family must provide. Read it to add one
    tokenizer_files.py  loads a tokenizer through transformers
    chat_template.py    chooses a model's chat template; own_templates.py has megaplato's
    exporting/          writes a model for megaplato, for transformers, for PEFT, or as GGUF for llama.cpp and Ollama
"""
