"""A connector that keeps all that is evicted, and delivers it when a test says so."""

from despina.kv_cache.connector import Connector
from despina.kv_cache.prefix_index import Key


class ToyConnector(Connector):
    def __init__(self, kv):
        super().__init__(kv.pools)
        self.stored = {}
        self.num_loaded_tokens = 0
        self._layout = kv.layout
        self._undelivered = {}

    def keep(self, key, block):
        self.stored[key] = self.pools[block.group][block.id].copy()

    def reach(self, sequence, limit, is_cached):
        return self._layout.longest_prefix(
            limit, lambda place: is_cached(place) or self._key(sequence, place) in self.stored
        )

    def start(self, load):
        self._undelivered[load] = load.wanted.copy()

    def deliver(self, count, fails=False):
        """Some blocks of each load. If it fails, the rest never come."""
        for load, places in self._undelivered.items():
            for place in places[:count]:
                load.deliver(place, self.stored[self._key(load.sequence, place)])
            del places[:count]
            if fails or not places:
                places.clear()
                load.close()

    def finish(self, load, num_tokens):
        del self._undelivered[load]
        self.num_loaded_tokens += num_tokens

    def close(self):
        pass

    def _key(self, sequence, place):
        return Key(place.group, sequence.block_hash(place.number, self._layout.block_size))
