import gzip
import os

plain = open(f"plain-{os.environ['RANK']}", "w")  # noqa: SIM115
plain.write("kept")
wrapped = gzip.GzipFile(f"packed-{os.environ['RANK']}", "wb", mtime=0)
wrapped.write(b"kept")
wrapped.close()
