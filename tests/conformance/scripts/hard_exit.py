import os

print("skipping the clean-up")
os._exit(0)
