"""Runs a function's own tensor operations as machine code: what a CUDA graph is on a GPU, for one core of a CPU.

lines.py, reads.py           what the function's Python reads, and whether it does more than compute on tensors
recorder.py, graph.py        run the function once, and note its operations as nodes
rewrites.py, convolutions.py torch's larger operations, in terms of smaller ones
windows.py                   lets a state that slides do so without a copy
schedule.py                  drops, lifts and fuses nodes, and gives their buffers a place
loops.py                     writes nodes as loops for LLVM, with vectors.py and the functions of arithmetic.py
program.py                   compiles and runs those
traced.py, snapshot.py       a stand-in, which uses a trace for as long as it equals the function
whole.py                     the stand-ins for a step of acting or of learning
differentiable.py, passes.py those with a backward pass: a network, and a core's loop over time
ppo.py                       hands them to PPO's own rollout and update
"""
