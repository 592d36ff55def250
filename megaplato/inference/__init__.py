"""Generates and scores replies with a trained model. Nothing here imports DeepSpeed.

chatbot.py, settings.py, options.py   the public interface, and the options for loading and decoding
loading.py                            puts a model on its devices
requests.py, tools.py                 turn a caller's dialogue and tools into a request for a reply
responder.py                          builds prompts, and generates and ranks candidate replies in batches
sequence_group.py                     does the same for one request a token at a time, for streaming and serving
search.py, penalties.py               choose each token, by sampling or beam search
cache.py                              runs prefill and decode steps against the KV cache
pool.py                               stores the keys and values of all requests
recurrent_cache.py                    stores the states of convolution and delta-rule layers
prefix_cache.py                       reuses both of those from one request to the next
path_cache.py                         replaces cache.py for a model that needs transformers' own cache
cudnn.py                              disables cuDNN's attention while decoding
footprint.py                          measures the size of a model's cache
parsing.py, response_templates.py     parse the generated tokens into text, reasoning and tool calls
scoring.py                            scores given replies
"""
