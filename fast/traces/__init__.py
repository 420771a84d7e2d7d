"""Runs a function's own tensor operations as machine code: what a CUDA graph is on a GPU, for one core of a CPU.

reads.py        finds, by lines.py, what the function's Python reads, and whether it does more than compute on tensors
recorder.py     runs the function once, and notes its operations as the nodes of graph.py
rewrites.py     expresses torch's larger operations in smaller ones, with convolutions.py
windows.py      lets a state that slides do so without a copy
schedule.py     drops, lifts and fuses nodes, and gives their buffers a place
loops.py        writes a node as loops for LLVM, with the vectors of vectors.py and the functions of arithmetic.py
program.py      compiles and runs those
whole.py        a function that needs no gradient of its results, such as a step of acting or of learning
passes.py       a function and its backward pass, for one step or for many
traced.py       the stand-in, which uses a trace for as long as it equals the function
"""
