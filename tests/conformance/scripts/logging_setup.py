import logging
import sys

print(logging.root.handlers, logging.root.level)
logging.basicConfig(stream=sys.stdout, level=logging.INFO)
logging.getLogger("trainer").info("configured")
