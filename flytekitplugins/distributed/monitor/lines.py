"""Bytes from a rank's pipe into whole lines, and into the current state of a progress bar."""

import codecs
import re

#: Output that never ends its line is cut here, so that memory stays bounded.
_LONGEST = 2**20
_CURSOR_UP = re.compile(r"(?:\x1b\[[0-9]*A)+$")


class Lines:
    """Splits one pipe's bytes into lines, on the console's thread in a task process."""

    def __init__(self) -> None:
        self._decoder = codecs.getincrementaldecoder("utf-8")("backslashreplace")
        self._rest = ""
        #: What a terminal would show of the line that is being redrawn, if one is.
        self.bar = ""

    def feed(self, data: bytes) -> list[str]:
        """The lines that ``data`` completes. Empty ``data`` is the end of the stream."""
        text = self._rest + self._decoder.decode(data, final=not data)
        *lines, self._rest = text.split("\n")
        if self._rest and (not data or len(self._rest) > _LONGEST):
            lines.append(self._rest)
            self._rest = ""
        if "\r" not in text:
            self.bar = ""
            return lines
        # A nested tqdm bar goes down a line, draws and goes up again; none of that is a line of output.
        lines = [_last_drawn(line) for line in lines if not _CURSOR_UP.search(line)]
        drawn = _last_drawn(self._rest)
        self.bar = _CURSOR_UP.sub("", drawn).rstrip() if "\r" in self._rest else ""
        if "\r" in self._rest:
            self._rest = "\r" + drawn + ("\r" if self._rest.endswith("\r") else "")
        return lines


def _last_drawn(line: str) -> str:
    return line.rstrip("\r").rpartition("\r")[2]
