"""Exports a model, for megaplato itself or for other programs.

export.py           what the command does: it chooses the format, the weights' dtype and the speaker
privacy.py          removes paths and personal data from a model's metadata
precision.py        refuses weights that a narrower dtype cannot hold
hf.py               the folder for transformers. saved_layout.py converts a wrapped model's tensors for it
peft_folder.py      the folder for PEFT, with an adapter alone
gguf.py             the folder for llama.cpp and Ollama, with gguf_weights.py, gguf_vocabulary.py and gguf_template.py
gguf_networks.py    each family as one of llama.cpp's architectures
chat.py             the chat template and sampling settings that a model was trained for
modelfile.py        those two, as Ollama reads them. segments.py analyses the template; go_template.py writes it
model_card.py       the README
folder.py           replaces an earlier export, but never a file that the user has edited
"""
