import os
import sys

import _neighbour

print(sys.path[0] == os.path.dirname(os.path.realpath(__file__)), _neighbour.NAME)
