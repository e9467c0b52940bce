import sys

print("é, 漢, 🙂")
print(sys.stdout.encoding, sys.stdout.fileno(), sys.stdout.isatty(), sys.stdout is sys.__stdout__, sys.stdout.mode)
print("a last line without its end", end="")
