"""The part of the audit that runs in the suite's interpreter.

It may import only pytest, torch, Triton, the standard library, and our modules that import nothing else.
"""
