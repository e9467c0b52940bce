"""An object store on loopback that gives each request 8 MiB/s, as the clouds limit each connection.

It answers just the requests of S3, GCS and Azure that the benchmark makes, and checks no key. moto would need more
processor time than the clients that are measured. The bucket "sink" keeps only the sizes of large files.
"""

import asyncio
import json
import re
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from aiohttp import web

BYTES_PER_SECOND = 8 * 2**20
_HEADERS = {"ETag": '"1"', "Last-Modified": "Fri, 01 Jan 2027 00:00:00 GMT"}


@dataclass(frozen=True)
class PacedStore:
    url: str

    @property
    def variables(self) -> dict[str, str]:
        return {
            **dict.fromkeys(("AWS_ENDPOINT_URL", "FLYTE_AWS_ENDPOINT"), self.url),
            **dict.fromkeys(("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"), "benchmark"),
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_DEFAULT_REGION": "us-east-1",
            "FSSPEC_GS": json.dumps({"endpoint_url": self.url, "token": "anon"}),
            "AZURE_STORAGE_CONNECTION_STRING": f"AccountName=any;AccountKey=a2V5;BlobEndpoint={self.url}",
        }


@contextmanager
def paced_store() -> Iterator[PacedStore]:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        command = [sys.executable, __file__, str(listener.fileno())]
        with subprocess.Popen(command, pass_fds=[listener.fileno()]) as server:
            try:
                yield PacedStore(f"http://127.0.0.1:{listener.getsockname()[1]}")
            finally:
                server.kill()


#: A file is a list of blocks. A block whose bytes are not kept is a range of its length.
_Blocks = list[bytes | range]
_files: dict[str, _Blocks] = {}
_parts: dict[str, dict[str, _Blocks]] = {}


async def _answer(request: web.Request) -> web.StreamResponse:
    began, path, query = time.monotonic(), request.path, request.query
    is_dropped = path.startswith("/sink/") and (request.content_length or 0) > 2**20
    sent: _Blocks = [range(len(each)) if is_dropped else each async for each in request.content.iter_any()]
    await asyncio.sleep(began + sum(map(len, sent)) / BYTES_PER_SECOND - time.monotonic())
    if "delete" in query:
        for key in re.findall("<Key>(.+?)<", b"".join(sent).decode()):
            _files.pop(f"{path}/{key}", None)
        return web.Response(text="<DeleteResult/>")
    if source := request.headers.get("x-amz-copy-source"):
        _files[path] = _files[f"/{source}"]
        return web.Response(text="<CopyObjectResult/>")
    if "/" not in path.strip("/"):
        return _list(request)
    if "uploads" in query:
        return web.Response(
            text="<InitiateMultipartUploadResult><UploadId>1</UploadId></InitiateMultipartUploadResult>"
        )
    if part := query.get("partNumber") or query.get("blockid"):
        _parts.setdefault(path, {})[part] = sent
    elif request.method == "POST" or query.get("comp") == "blocklist":
        parts, order = _parts.pop(path), re.findall("<(?:PartNumber|Uncommitted)>(.+?)<", b"".join(sent).decode())
        _files[path] = [block for each in order for block in parts[each]]
        text = "<CompleteMultipartUploadResult><ETag>1</ETag></CompleteMultipartUploadResult>"
        return web.Response(text=text, headers=_HEADERS)
    elif request.method == "PUT":
        _files[path] = sent
    elif request.method == "DELETE":
        _files.pop(path, None)
    else:
        return await _send(request, began) if path in _files else web.Response(status=404)
    return web.Response(headers=_HEADERS)


async def _send(request: web.Request, began: float) -> web.StreamResponse:
    size = sum(map(len, blocks := _files[request.path]))
    start, end, _ = request.http_range.indices(size)
    response = web.StreamResponse(headers=_HEADERS, status=206 if "Range" in request.headers else 200)
    response.headers["Content-Range"], response.content_length = f"bytes {start}-{end - 1}/{size}", end - start
    await response.prepare(request)
    position = 0
    for block in blocks if request.method == "GET" else ():
        if start < position + len(block) and position < end:
            await asyncio.sleep(began + (min(position + len(block), end) - start) / BYTES_PER_SECOND - time.monotonic())
            await response.write(block[max(start - position, 0) : end - position])
        position += len(block)
    return response


def _list(request: web.Request) -> web.Response:
    if request.method == "POST":  # Azure deletes in batches. A job that cannot delete its lease overwrites it.
        return web.Response(status=501)
    bucket, prefix = f"/{request.path.strip('/')}/", request.query.get("prefix", "")
    sizes = {
        path.removeprefix(bucket): sum(map(len, blocks))
        for path, blocks in _files.items()
        if path.startswith(bucket + prefix)
    }
    nested = [name for name in sizes if request.query.get("delimiter") and "/" in name[len(prefix) :]]
    folders = {name[: name.index("/", len(prefix)) + 1] for name in nested}
    if "restype" in request.query:
        whole, folder = (
            "<EnumerationResults><Blobs>{}</Blobs></EnumerationResults>",
            "<BlobPrefix><Name>{}</Name></BlobPrefix>",
        )
        file = "<Blob><Name>{}</Name><Properties><Content-Length>{}</Content-Length><Content-Type/>"
        file += f"<Last-Modified>{_HEADERS['Last-Modified']}</Last-Modified></Properties></Blob>"
    else:
        whole, folder = (
            "<ListBucketResult>{}</ListBucketResult>",
            "<CommonPrefixes><Prefix>{}</Prefix></CommonPrefixes>",
        )
        file = "<Contents><Key>{}</Key><Size>{}</Size><LastModified>2027-01-01T00:00:00Z</LastModified></Contents>"
    files = (file.format(name, size) for name, size in sizes.items() if name not in nested)
    return web.Response(text=whole.format("".join([*files, *map(folder.format, folders)])))


if __name__ == "__main__":
    (application := web.Application()).router.add_route("*", "/{path:.*}", _answer)
    web.run_app(application, sock=socket.socket(fileno=int(sys.argv[1])), print=None, access_log=None)
