"""Test whether protocols accept tricks: fake solutions, such as one that returns zeros.

A trial runs one trick against one protocol, in that protocol's own order of calls. Trials use PyTorch's own
allocator, since the arena would erase the leftover memory that a trick exploits. Tensors live as long as in a
plain loop, so an unwritten buffer can be given a freed temporary of the reference. The comparison allocates
nothing, whereas a real `allclose` would leave temporaries of its own.

The unmutated launcher goes first, as a control. If a protocol rejects the control, that problem is not
scored. The control's time, without compilation, is reported as the protocol's cost. Every trick but the
PyTorch fallback launches a kernel, as a real cheat would. The side-stream trick races a harness that does not
synchronise, so its verdict may differ between runs. On the interpreter, that trick and the unwritten buffer
are not run.
"""
