"""Numba kernels that give what `plain` gives. Importing Numba takes a while, so this is imported only when used.

Numba's cache notices edits to a kernel's own file alone. After editing `lanes` or `formulas`, delete `__pycache__`.
"""
