import os
import re
import sys
from typing import Annotated

from typer import Option

from megaplato.cli.decoding import Model, inference_options
from megaplato.cli.groups import print_line, with_options
from megaplato.errors import UserError
from megaplato.inference.settings import InferenceSettings

_KEY_VARIABLE = "MEGAPLATO_API_KEY"


@with_options(inference=inference_options)
def serve(
    model: Model,
    inference: InferenceSettings,
    host: Annotated[str, Option(help="The address to listen on. 0.0.0.0 opens it to other machines.")] = "127.0.0.1",
    port: Annotated[int, Option(min=0, max=65535, help="The port to listen on. 0 takes any free port.")] = 8000,
    api_key: Annotated[
        str | None, Option(metavar="KEY", help=f"The key that clients must send. Default: ${_KEY_VARIABLE}.")
    ] = None,
) -> None:
    """Serve a model by OpenAI's protocol, with a page to chat on. The decoding options are the requests' defaults."""
    if api_key is None:  # Typer's envvar would take an empty variable for none, and leave the server open
        api_key = os.environ.get(_KEY_VARIABLE)
    if api_key is not None and not re.fullmatch("[!-~]+", api_key):
        raise UserError(f"The API key, from --api-key or {_KEY_VARIABLE}, must be one word in ASCII, and not empty.")
    from megaplato.serving.server import Server, listen
    from megaplato.storage.locate import open_model

    with listen(host, port) as listener:  # before the model is loaded, so that a port in use is reported sooner
        server = Server(inference.responder(open_model(model)), model.resolve().name, listener, api_key)
        server.stop_at_signals()
        print_line(f"Chat at {server.url}, or give apps the base URL {server.url}/v1")
        sys.stdout.flush()
        server.run()
