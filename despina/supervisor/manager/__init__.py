"""The one owner of a model's life: it converts, grants memory, loads and evicts.

preparation  converts a model and links it into Triton's repository, in a process of its own
profile      what a converted model needs and can do, read without loading it
budget       which models fit in memory together, and how they divide the KV budget
catalogue    the models that may be served: those that were named, and the stored ones
loader       puts them into Triton, and takes them out
manager      decides which are loaded, and which make room
pulls        downloads that a gateway has asked for
service      answers gateways, and Triton's own load call
"""
