import os
import sys

import _neighbour

print(sys.path[0] == os.path.dirname(__file__), _neighbour.NAME)
