"""One model's layers on several processes or machines.

The decoder is the first stage. It also keeps the head, so only hidden rows cross the network.

placement  what the supervisor tells a stage, and asks of it
messages   what the decoder and a stage say to each other
stage      a range of layers, with their weights and their part of each block
host       a later stage's side: it joins a decoder, and answers its calls
remote     the decoder's side: it waits for the stages, calls them, and notices their loss
runner     the stages together, as one runner
"""
