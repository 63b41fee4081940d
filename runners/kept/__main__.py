"""A kept engine's entry point."""

import socket
import sys
from pathlib import Path

from vlm.devices.host import share_heaps
from vlm.runners.kept.keeper import Keeper

share_heaps()
Keeper(socket.socket(fileno=int(sys.argv[1])), Path(sys.argv[2])).run()
