import os
from pathlib import Path

Path(f"rank-{os.environ['RANK']}.txt").write_text("written beside the command")
