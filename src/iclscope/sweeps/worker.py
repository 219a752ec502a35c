"""A local worker: it reads a ticket a line, and writes its progress and its answer a line each."""

import _thread
import json
import os
import queue
import signal
import sys
import threading
from contextlib import suppress


def main() -> None:
    from iclscope.sweeps.jobs import serve

    # Whatever else prints, down to C libraries, goes to standard error.
    channel = os.fdopen(os.dup(1), "w", encoding="utf-8")
    os.dup2(2, 1)
    tickets: queue.SimpleQueue[str | None] = queue.SimpleQueue()

    def listen() -> None:
        """The input ends when the driver stops or dies. The run then saves its step."""
        for line in sys.stdin:
            tickets.put(line)
        _thread.interrupt_main()
        tickets.put(None)

    def send(kind: str, text: str) -> None:
        print(json.dumps([kind, text]), file=channel, flush=True)

    signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell's `&` leaves it ignored.
    threading.Thread(target=listen, daemon=True).start()
    while ticket := tickets.get():
        send("answer", serve(ticket, lambda text: send("say", text)))


if __name__ == "__main__":
    with suppress(KeyboardInterrupt, BrokenPipeError):
        main()
    os._exit(0)  # Nothing is left to flush, and PyTorch's own shutdown is slow.
