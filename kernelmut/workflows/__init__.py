"""The commands that run code. Each is a policy on top of the runtime, with its own `worker` package."""
