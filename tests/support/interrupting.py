"""Stop a command just before one of its changes to a store, with no chance to clean up."""

from itertools import count

import pytest

from probestack.store.files import LocalFiles


class Killed(BaseException):
    pass


def is_killed_at(change, command):
    """Let `command` make that many changes to files. Return whether it wanted to make more."""
    changes, remove = count(), LocalFiles.remove

    def guarded(method):
        def call(files, path, *arguments):
            if not path.startswith(".running") and next(changes) >= change:
                raise Killed
            return method(files, path, *arguments)

        return call

    def remove_like_s3(files, path):
        for inner in files.walk(path):
            guarded(remove)(files, inner)
        guarded(remove)(files, path)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(LocalFiles, "remove", remove_like_s3)
        patch.setattr(LocalFiles, "write", guarded(LocalFiles.write))
        try:
            command()
        except Killed:
            return True
    return False
