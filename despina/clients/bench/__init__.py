"""`despina bench`: a load generator for any server with OpenAI's API.

As a library: `report = await load.measure(BenchSettings(...))`.
"""
