"""A file system that keeps the rules in gcsfuse's docs/semantics.md, over a folder for the bucket.

    python bucket_fs.py BUCKET MOUNT_POINT CACHE_SECONDS

Several mounts of one bucket stand for several hosts. The bucket has a hierarchical namespace.

- A written file is stored when it is closed. An fsync stores it only if it was not empty when it
  was opened, as with streaming writes.
- Storing a file fails with ESTALE once it has been renamed, or replaced by another mount.
- Reading fails with ESTALE once the object has changed, if only in its time.
- An object takes one update a second. A faster one waits, and is noted in BUCKET.throttled.
- What a name is, or that it is nothing, and what was read of it, is cached for CACHE_SECONDS.
  Listing a folder renews that for the names in it.
- There are no hard links, and chmod is ignored.
"""

import contextlib
import errno
import functools
import itertools
import os
import stat
import sys
import threading
import time
import uuid
from dataclasses import dataclass
from pathlib import Path

import mfusepy


def fail(number):
    raise OSError(number, os.strerror(number))


def generation(status):
    return status and (status.st_ino, status.st_mtime_ns)


@dataclass
class Entry:
    expires: float
    status: os.stat_result | None
    content: bytes | None = None


@dataclass
class Upload:
    """A file that is open for writing. All its handles on this mount share it."""

    path: str
    source: object  # the generation that it was read from
    content: bytearray
    is_dirty: bool
    is_streaming: bool
    mtime_ns: int
    handles: int = 0


def one_at_a_time(method):
    @functools.wraps(method)
    def locked(self, *arguments):
        with self.turn:
            return method(self, *arguments) or 0

    return locked


class Bucket(mfusepy.Operations):
    use_ns = True

    def __init__(self, root, cache_seconds):
        self.root, self.cache_seconds = root, cache_seconds
        self.turn = threading.Condition()
        self.cache, self.uploads, self.handles, self.updated_at = {}, {}, {}, {}
        self.numbers = itertools.count(1)

    def object(self, path):
        return Path(self.root + path)

    def stored(self, path):
        with contextlib.suppress(FileNotFoundError, NotADirectoryError):
            return self.object(path).lstat()

    def look_up(self, path, afresh=False):
        known = self.cache.get(path)
        if afresh or known is None or known.expires <= time.monotonic():
            status = self.stored(path)
            is_same = known and generation(known.status) == generation(status)
            expires = time.monotonic() + self.cache_seconds
            self.cache[path] = Entry(expires, status, known.content if is_same else None)
        return self.cache[path]

    def forget(self, path):
        for name in [each for each in self.cache if f"{each}/".startswith(f"{path}/")]:
            del self.cache[name]

    def upload_at(self, path):
        upload = self.uploads.get(path)
        return upload if upload and upload.source == generation(self.look_up(path).status) else None

    def wait_to_update(self, path):
        def seconds_left():
            return self.updated_at.get(path, -1) + 1 - time.monotonic()

        if seconds_left() > 0:
            with Path(f"{self.root}.throttled").open("a") as notes:
                print(path, file=notes)
        while (seconds := seconds_left()) > 0:
            self.turn.wait(seconds)  # other calls go on meanwhile
        self.updated_at[path] = time.monotonic()

    def store(self, upload):
        if not upload.is_dirty:
            return
        self.wait_to_update(upload.path)
        is_moved = self.uploads.get(upload.path) is not upload
        if is_moved or generation(self.stored(upload.path)) != upload.source:
            fail(errno.ESTALE)
        new = Path(f"{self.root}.{uuid.uuid4().hex}")
        new.write_bytes(upload.content)
        os.utime(new, ns=(upload.mtime_ns, upload.mtime_ns))
        new.replace(self.object(upload.path))
        upload.source = generation(self.look_up(upload.path, afresh=True).status)
        upload.is_dirty = upload.is_streaming = False

    def download(self, path, source):
        entry = self.look_up(path)
        if generation(entry.status) == source and entry.content is not None:
            return entry.content
        if generation(self.stored(path)) != source:
            self.forget(path)
            fail(errno.ESTALE)
        entry.content = self.object(path).read_bytes()
        return entry.content

    def new_handle(self, opened):
        self.handles[number := next(self.numbers)] = opened
        return number

    @one_at_a_time
    def getattr(self, path, handle=None):
        opened = self.handles.get(handle)
        if isinstance(opened, tuple):
            path = opened[0]
        if upload := opened if isinstance(opened, Upload) else self.upload_at(path):
            kind, size, changed = stat.S_IFREG, len(upload.content), upload.mtime_ns
        else:
            status = self.look_up(path).status or fail(errno.ESTALE if opened else errno.ENOENT)
            kind, size, changed = stat.S_IFMT(status.st_mode), status.st_size, status.st_mtime_ns
        fixed = {"st_nlink": 1, "st_uid": os.getuid(), "st_gid": os.getgid()}
        return fixed | {"st_mode": kind | 0o755, "st_size": size, "st_mtime": changed}

    @one_at_a_time
    def opendir(self, path):
        return self.new_handle((path, None))

    @one_at_a_time
    def readdir(self, path, handle):
        path, _ = self.handles[handle]
        folder = path.rstrip("/")
        names = {each.name for each in self.object(path).iterdir()}
        for name in names:
            self.look_up(f"{folder}/{name}", afresh=True)
        unstored = (Path(each) for each, upload in self.uploads.items() if upload.source is None)
        return [".", "..", *names | {each.name for each in unstored if each.parent == Path(path)}]

    @one_at_a_time
    def create(self, path, mode, flags=None):
        self.uploads[path] = Upload(path, None, bytearray(), True, True, time.time_ns(), handles=1)
        return self.new_handle(self.uploads[path])

    @one_at_a_time
    def open(self, path, flags):
        if (upload := self.upload_at(path)) is None:
            status = self.look_up(path).status or fail(errno.ENOENT)
            if flags & os.O_ACCMODE == os.O_RDONLY:
                return self.new_handle((path, generation(status)))
            content = bytearray(self.download(path, generation(status)))
            upload = Upload(
                path, generation(status), content, False, not content, status.st_mtime_ns
            )
            self.uploads[path] = upload
        upload.handles += 1
        if flags & os.O_TRUNC:
            self.resize(upload, 0)
        return self.new_handle(upload)

    @one_at_a_time
    def read(self, path, size, offset, handle):
        opened = self.handles[handle]
        opened = opened if isinstance(opened, Upload) else self.upload_at(opened[0]) or opened
        content = opened.content if isinstance(opened, Upload) else self.download(*opened)
        return bytes(content[offset : offset + size])

    @one_at_a_time
    def write(self, path, data, offset, handle):
        upload = self.handles[handle]
        self.resize(upload, max(len(upload.content), offset))
        upload.content[offset : offset + len(data)] = data
        return len(data)

    def resize(self, upload, length):
        upload.content[length:] = b""
        upload.content += bytes(length - len(upload.content))
        upload.is_dirty, upload.mtime_ns = True, time.time_ns()

    @one_at_a_time
    def truncate(self, path, length, handle=None):
        own = handle or self.open(path, os.O_WRONLY)
        self.resize(self.handles[own], length)
        if handle is None:
            self.flush(path, own)
            self.release(path, own)

    @one_at_a_time
    def flush(self, path, handle):
        if isinstance(opened := self.handles[handle], Upload):
            self.store(opened)

    @one_at_a_time
    def fsync(self, path, only_data, handle):
        if isinstance(opened := self.handles[handle], Upload) and not opened.is_streaming:
            self.store(opened)

    @one_at_a_time
    def release(self, path, handle):
        if isinstance(opened := self.handles.pop(handle), Upload):
            opened.handles -= 1
            if not opened.handles and self.uploads.get(opened.path) is opened:
                del self.uploads[opened.path]

    @one_at_a_time
    def utimens(self, path, times=None):
        is_now = times is None or times[1] < 2**30  # UTIME_NOW is a small number
        changed = time.time_ns() if is_now else times[1]
        if upload := self.upload_at(path):
            upload.mtime_ns = changed
        if not (upload and upload.is_dirty) and not self.object(path).is_dir():
            self.wait_to_update(path)
            os.utime(self.object(path), ns=(changed, changed), follow_symlinks=False)
            stored = generation(self.look_up(path, afresh=True).status)
            if upload:
                upload.source = stored

    @one_at_a_time
    def rename(self, old, new):
        moved = [each for each in self.uploads if f"{each}/".startswith(f"{old}/")]
        if old in moved:
            self.store(self.uploads[old])
        if not self.object(old).is_dir():
            self.wait_to_update(new)
        self.object(old).rename(self.object(new))
        for path in (*moved, new):
            self.uploads.pop(path, None)
        self.forget(old)
        self.forget(new)

    @one_at_a_time
    def unlink(self, path):
        if upload := self.uploads.pop(path, None):
            upload.is_dirty = False
        self.forget(path)
        self.object(path).unlink(missing_ok=upload is not None)

    @one_at_a_time
    def mkdir(self, path, mode):
        self.forget(path)
        self.object(path).mkdir()

    @one_at_a_time
    def rmdir(self, path):
        self.forget(path)
        self.object(path).rmdir()

    @one_at_a_time
    def symlink(self, path, target):
        self.forget(path)
        self.object(path).symlink_to(target)

    def readlink(self, path):
        return os.readlink(self.object(path))  # noqa: PTH115 (its text, unchanged)

    def link(self, path, target):
        fail(errno.ENOSYS)

    def chmod(self, path, mode):
        return 0

    def statfs(self, path):
        return {"f_bsize": 4096, "f_frsize": 4096, "f_blocks": 2**30, "f_bavail": 2**30}

    def init_with_config(self, connection, config):
        config.hard_remove = config.nullpath_ok = (
            1  # libfuse would keep open files under a new name
        )
        config.entry_timeout = config.attr_timeout = config.negative_timeout = 0


class Mount(mfusepy.FUSE):
    def truncate_fuse_3(self, path, length, info):
        """mfusepy leaves the handle out, and a call for an open file has no path."""
        return self.operations.truncate(
            path and os.fsdecode(path), length, info.contents.fh if info else None
        )


if __name__ == "__main__":
    bucket, mount_point, seconds = sys.argv[1:]
    Mount(Bucket(bucket, float(seconds)), mount_point, foreground=True, subtype="gcsfuse")
