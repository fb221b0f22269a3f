"""The commands that run code, each built on `runtime`. A workflow's own worker code is in its `worker`."""
