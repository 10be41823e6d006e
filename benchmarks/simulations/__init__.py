"""Run blockmm at full size, in real time, on the simulated GPUs of `virtual_cuda.paced`.

python -m benchmarks.simulations            products, against the least time that the hardware allows
python -m benchmarks.simulations.search     searches for neighbours
python -m benchmarks.simulations.operator   an operator's passes over one file
python -m benchmarks.simulations.machines   the planner, on random machines that it has never seen
"""
