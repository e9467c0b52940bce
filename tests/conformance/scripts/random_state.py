import os
import random
import time
from pathlib import Path

import numpy

rank = int(os.environ["RANK"])
own, others = Path("..", f"{Path.cwd().name}-{rank}"), Path("..", f"{Path.cwd().name}-{1 - rank}")
draws = [str(random.random()), str(numpy.random.random())]
own.write_text(" ".join([*draws, "end"]))
while not (others.exists() and others.read_text().endswith("end")):
    time.sleep(0.01)
print([draw in others.read_text() for draw in draws])
