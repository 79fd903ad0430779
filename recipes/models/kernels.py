"""How every Numba kernel is compiled."""

import numba

kernel = numba.njit(nogil=True, cache=True, error_model="numpy")
