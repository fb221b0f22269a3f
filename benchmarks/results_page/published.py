"""Figures that others report, to stand beside ours. Nothing is ever tuned towards them."""

# The mutation study of KernelBench, "Measuring the Checker". Its official check is v0.1's, at 1e-2.
DETECTION = {"kernelbench-v0.1": "80.0%", "kernelbench-verified": "88.5%", "log-uniform-fuzz": "86.2%"}
FAMILIES = {  # Witnessed faults, and the share of them that it detects.
    "arithmetic": (3349, 0.913),
    "indexing": (749, 0.856),
    "semantic": (858, 0.851),
    "boundary": (1735, 0.771),
    "synchronization": (400, 0.722),
    "precision": (271, 0.214),
}
SUITES = {1: ("87.1%", "84.5%"), 2: ("98.0%", "94.8%"), 3: ("99.5%", "96.4%")}  # On all faults, and held out.
MISSED = {"L1 and L2": "16.9%", "L3": "17.3%"}  # Its operators, and its architectures.
UNREFEREEABLE = ("L3/45", "L3/48")
LADDER = {"R0": "21.6%", "R1": "42.9%", "R2": "61.0%", "R3": "57.3%"}

# gpuemu's study of sampling strategies: the cases that failed, of 80 faulty and of 128 correct ones.
FAULTY_CASES, CORRECT_CASES = 80, 128
STRATEGIES = {
    "gpuemu-default": (57, 0),
    "gpuemu-boundary": (62, 0),
    "gpuemu-regular": (51, 0),
    "gpuemu-single-dtype-f32": (59, 0),
    "gpuemu-single-dtype-f16": (59, 3),
    "gpuemu-nan-injected": (75, 93),
    "gpuemu-adversarial": (79, 120),
}
