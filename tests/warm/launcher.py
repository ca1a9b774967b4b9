"""Stands in for `python`: `server.py` runs the command, and this process ends as that one does.

Run it as `launcher.py SOCKET EXECUTABLE ARGUMENT...`. It imports little, so that it starts quickly.
"""

import marshal
import os
import signal
import socket
import sys

address, executable, *arguments = sys.argv[1:]
command = {
    "executable": executable,
    "arguments": arguments,
    "folder": os.getcwd(),  # noqa: PTH109 - Importing pathlib would take longer than all the rest.
    "environment": dict(os.environ),
}
server = socket.socket(socket.AF_UNIX)
server.connect(address)
socket.send_fds(server, [b"."], [0, 1, 2])
server.sendall(marshal.dumps(command))
os.closerange(0, 2)  # Whoever reads the command's output must see it end when the command does.

for number in (signal.SIGINT, signal.SIGTERM, signal.SIGABRT):
    signal.signal(number, lambda number, _: server.sendall(bytes([number])))

answer = server.recv(16)
if not answer:
    print("The warm Python's server gave no exit status.", file=sys.stderr)
status = int(answer or 99)
if status < 0:
    if -status != signal.SIGKILL:
        signal.signal(-status, signal.SIG_DFL)
    signal.raise_signal(-status)
sys.exit(status)
