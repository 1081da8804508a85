import signal
import subprocess
import sys
import time

PROGRAM = """
import time
from despina.clock import awake
began = awake(), time.monotonic()
time.sleep(1)
print(awake() - began[0], flush=True)
input()
print(time.monotonic() - began[1] - (awake() - began[0]))
"""


def test_the_clock_runs_but_leaves_out_a_pause():
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", PROGRAM], **pipes) as process:
        assert float(process.stdout.readline()) >= 0.5
        process.send_signal(signal.SIGSTOP)
        time.sleep(2)
        process.send_signal(signal.SIGCONT)
        left_out = float(process.communicate("\n")[0])
    assert left_out > 1
