"""Placing a window's rows in their batches: as Triton kernels, and as compiled loops for the CPU device.

The two take the same arguments, all integers or addresses, and give the same bytes.
"""
