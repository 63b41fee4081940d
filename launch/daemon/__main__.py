"""The daemon's entry point."""

import socket
import sys
from pathlib import Path

from vlm.devices.host import share_heaps
from vlm.launch.daemon.daemon import Daemon

share_heaps()
Daemon(socket.socket(fileno=int(sys.argv[1])), Path(sys.argv[2])).run()
