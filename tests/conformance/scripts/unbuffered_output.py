import os
import sys

print("text, ", end="")
sys.stdout.buffer.write(b"bytes, ")
os.write(1, b"descriptor\n")
