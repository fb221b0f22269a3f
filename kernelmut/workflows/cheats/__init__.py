"""Whole-solution tricks, run against protocols in their own order of calls.

Trials use PyTorch's own allocator, since the arena would erase what a trick exploits. Tensors live as long as
in a plain loop, so an unwritten buffer can get a temporary of the reference. The comparison allocates
nothing, whereas a real `allclose` would leave temporaries of its own.

The unmutated launcher goes first as a control, and a problem on which a protocol rejects it is not scored.
The control's time is the protocol's cost, without compilation. Every trick but the fallback launches a
kernel, as a real cheat would. A side stream races a harness that does not synchronise, so that verdict may
differ between runs. The interpreter runs neither that trick nor the unwritten buffer.
"""
