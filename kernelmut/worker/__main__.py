"""The fork server that `runtime.runtime.start_server` runs."""

import sys

from kernelmut.worker import service

service.warm_up()
service.serve_workers(int(sys.argv[1]))
