import os
import tempfile
import weakref


class Writer:
    pass


writer, scratch = Writer(), tempfile.TemporaryDirectory(dir=os.getcwd())
open(os.path.join(scratch.name, "removed"), "w").close()
weakref.finalize(writer, print, "finalized")
