"""The routes that generate, and those that go with them.

Each API is a translation in (a `GenerationBody`, to the one request type) and a translation out
(a `Translation`, from the one event stream). `relay` runs the two together.
"""

from aiohttp import web

from despina_gateway.api import chat_completions, completions, embeddings, openapi, page, tokens
from despina_gateway.api.messages import routes as messages
from despina_gateway.api.responses import routes as responses
from despina_gateway.api.responses.store import ResponseStore
from despina_gateway.state import SETTINGS

routes = [
    web.post("/v1/chat/completions", chat_completions.create_chat_completion),
    web.post("/v1/completions", completions.create_completion),
    web.post("/v1/responses", responses.create_response),
    web.get("/v1/responses/{response_id}", responses.get_response),
    web.delete("/v1/responses/{response_id}", responses.delete_response),
    web.post("/v1/messages", messages.create_message),
    web.post("/v1/messages/count_tokens", messages.count_tokens),
    web.post("/v1/embeddings", embeddings.create_embeddings),
    web.post("/tokenize", tokens.tokenize),
    web.post("/detokenize", tokens.detokenize),
    web.get("/openapi.json", openapi.get_openapi),
    web.get("/", page.get_page),
]


def setup(app: web.Application) -> None:
    settings = app[SETTINGS]
    app[responses.STORE] = ResponseStore(
        settings.max_stored_responses, settings.max_stored_response_bytes
    )
