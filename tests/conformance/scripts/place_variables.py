import os

for name in ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "GROUP_RANK", "GROUP_WORLD_SIZE"):
    print(name, os.environ[name])
print([os.environ[f"ROLE_{name}"] for name in ("NAME", "RANK", "WORLD_SIZE")])
