"""Equals of single functions and layers, on Numba, oneDNN and Triton."""
