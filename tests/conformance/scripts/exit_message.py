import os
import sys

if os.environ["RANK"] == "1":
    print("leaving")
    sys.exit("")
