"""The fork server that `runtime.runtime.start_server` runs."""

import gc
import sys

if __name__ == "__main__":
    # Importing PyTorch makes many objects and no garbage, so collecting meanwhile only costs time.
    gc.disable()
    from kernelmut.worker import service

    service.warm_up()
    gc.enable()
    service.serve_workers(int(sys.argv[1]))
