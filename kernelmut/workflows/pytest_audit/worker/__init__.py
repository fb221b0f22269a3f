"""The part of the audit that runs in the suite's interpreter.

It may import only pytest, torch, Triton, the standard library, and those of our modules that need no more.
"""
