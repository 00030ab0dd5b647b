"""The program that runs under the Poplar SDK's Python.

It keeps to Python 3.8, and imports only the standard library, NumPy and `popart`.
"""
