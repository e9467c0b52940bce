import os
import sys
from pathlib import Path

if os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
    sys.exit(int(os.environ["RANK"]))
Path(f"round-{os.environ['RANK']}").write_text(os.environ["TORCHELASTIC_RESTART_COUNT"])
