"""The entry point of `python -m kernelmut`."""

from kernelmut.cli.main import main

main()
