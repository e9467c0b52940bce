import ctypes

ctypes.CDLL(None).puts(b"buffered by the C library")
