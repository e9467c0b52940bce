import builtins
import os
import sys

print(__name__, __package__, __spec__, __doc__, os.path.isabs(__file__), type(__loader__).__name__)
print(sys.modules["__main__"].__dict__ is globals(), __builtins__ is builtins, sorted(globals()))
