"""Answers a question about a folder of Markdown and text files, with three models on one server.

despina serve --models-config examples/retrieval.toml
python examples/ask_documents.py docs "Which routes can rerank documents?"
"""

import argparse
import json
import textwrap
import urllib.request
from pathlib import Path

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("folder", type=Path)
parser.add_argument("question")
parser.add_argument("--url", default="http://127.0.0.1:8080")
options = parser.parse_args()


def post(route, **body):
    """No request names a model, since each route goes to the first one that can answer it."""
    headers = {"Content-Type": "application/json"}
    request = urllib.request.Request(options.url + route, json.dumps(body).encode(), headers)
    with urllib.request.urlopen(request) as response:
        return json.load(response)


def embed(texts):
    for start in range(0, len(texts), 1000):
        reply = post("/v1/embeddings", input=texts[start : start + 1000], truncate_prompt_tokens=-1)
        yield from (item["embedding"] for item in reply["data"])


sources = {
    passage: str(path.relative_to(options.folder))
    for path in sorted(options.folder.rglob("*"))
    if path.suffix in (".md", ".txt") and path.is_file()
    for paragraph in path.read_text("utf-8-sig", errors="replace").split("\n\n")
    for passage in textwrap.wrap(paragraph, 800)
}
if not sources:
    parser.error(f"{options.folder} has no text in .md or .txt files")

# The embedding model narrows the passages down to 20. A real program would store their vectors.
asked, *vectors = embed([options.question, *sources])
likeness = [sum(a * b for a, b in zip(asked, vector, strict=True)) for vector in vectors]
nearest = [passage for _, passage in sorted(zip(likeness, sources, strict=True), reverse=True)[:20]]

# The reranker reads each of those beside the question, and keeps 3.
ranking = post(
    "/v1/rerank", query=options.question, documents=nearest, top_n=3, truncate_prompt_tokens=-1
)
best = [result["document"]["text"] for result in ranking["results"]]

prompt = "\n\n".join([*best, f"Answer from the passages above: {options.question}"])
messages = [{"role": "user", "content": prompt}]
reply = post("/v1/chat/completions", messages=messages, temperature=0, max_tokens=200)
print(reply["choices"][0]["message"]["content"])
print("\nSources:", ", ".join(dict.fromkeys(sources[passage] for passage in best)))
