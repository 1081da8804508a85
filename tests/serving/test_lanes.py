import queue
import threading
from functools import partial

from despina.serving.lanes import Lanes
from tests.support.server import PATIENCE


def test_a_lane_takes_one_thread_and_keeps_its_order():
    lanes, gate, done = Lanes(2, "test"), threading.Event(), queue.SimpleQueue()
    lanes.submit(partial(gate.wait, PATIENCE), "batch")
    for number in range(5):
        lanes.submit(partial(done.put, number), "batch")
    lanes.submit(partial(done.put, "bystander"))
    assert done.get(timeout=PATIENCE) == "bystander"
    gate.set()
    assert [done.get(timeout=PATIENCE) for _ in range(5)] == [0, 1, 2, 3, 4]
    lanes.close()


def test_lanes_take_turns():
    lanes, gate, done = Lanes(1, "test"), threading.Event(), queue.SimpleQueue()
    lanes.submit(partial(gate.wait, PATIENCE))
    for lane in "aaabb":
        lanes.submit(partial(done.put, lane), lane)
    gate.set()
    assert "".join(done.get(timeout=PATIENCE) for _ in range(5)) == "ababa"
    lanes.close()
