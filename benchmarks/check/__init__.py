"""Does `check` fail real bugs and seeded faults, pass correct kernels, and do it fast?"""
