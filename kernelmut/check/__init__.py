"""Is this kernel correct? One candidate against one reference, judged by the fp64 oracle.

The caller's process plans steps and reads their reports. Only `kernelmut.check.worker` imports torch.
"""
