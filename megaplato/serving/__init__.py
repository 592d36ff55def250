"""The HTTP server, with OpenAI's chat completions API and a chat page.

server.py          listens, and shuts down gracefully
app.py             defines the routes
guard.py           checks the API key and the origin
chat_request.py    validates a request's body, and turns it into decoding options
truncation.py      shortens requests that exceed the model's context
chat_response.py   formats a completion, as one object or as server-sent events
scheduler.py       generates the replies of all requests with continuous batching
"""
