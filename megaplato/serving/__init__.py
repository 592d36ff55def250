"""The HTTP server, with OpenAI's chat completions and a page to chat on.

server.py      listens, and stops in good order
app.py         the routes
guard.py       who may use the model
asking.py      a request's body, checked and turned into decoding options
overlong.py    requests with more text than the model reads
answering.py   a completion, whole or as events
scheduler.py   writes all requests' replies together
"""
