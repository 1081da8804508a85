"""Ollama's API, which many editors and home servers speak: the routes under /api."""

from despina_gateway.api.ollama import embed, generate, models, store

routes = [*generate.routes, *embed.routes, *models.routes, *store.routes]
