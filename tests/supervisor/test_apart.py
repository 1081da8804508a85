import subprocess
import sys

from tests.support.server import PATIENCE


def run(program):
    """With a buffered stderr, as users have."""
    command = [sys.executable, "-E", "-c", f"from despina.supervisor.apart import *\n{program}"]
    return subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE, check=True)


def test_work_can_log_although_another_thread_was_logging_at_the_fork():
    program = """
import io, logging, os, threading, time

class SlowTerminal(io.FileIO):
    def write(self, line):
        is_writing.set()
        time.sleep(0.2)
        return super().write(line)

is_writing = threading.Event()
logging.basicConfig(stream=io.TextIOWrapper(io.BufferedWriter(SlowTerminal(2, "w", False))))
threading.Thread(target=logging.error, args=["a request"]).start()
is_writing.wait()
run_apart(lambda _: logging.error("a conversion"), "It")
"""
    assert run(program).stderr.splitlines() == ["ERROR:root:a request", "ERROR:root:a conversion"]


def test_an_exit_does_not_wait_for_the_work():
    program = """
import signal, threading

has_begun = threading.Event()
work = lambda tell: (tell("begun"), signal.pause())
arguments = work, "It", lambda _: has_begun.set()
threading.Thread(target=run_apart, args=arguments, daemon=True).start()
has_begun.wait()
print("leaving")
"""
    assert run(program).stdout == "leaving\n"
