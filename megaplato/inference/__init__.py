"""Replies from a trained model. Nothing here imports DeepSpeed.

requests.py, tools.py               from a caller's dialogue and tools to the reply that is to be written
responder.py, drafts.py             lay prompts out, and write and rank candidates, whole or a token at a time
search.py, cache.py                 choose each token, and feed it to the model
pool.py                             keeps the keys and values of all requests
recurrent_cache.py                  keeps the states of convolutions and delta rules
memory.py                           keeps both of those from one request to the next
path_cache.py                       takes the cache's place for a model that accepts no mixer
cudnn.py                            keeps cuDNN's attention out of both
footprint.py                        measures what a cache takes
parsing.py, response_templates.py   from the tokens that were written to a text, reasoning and calls
"""
