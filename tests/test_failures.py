import errno
import os
import shutil

import pytest

from tms_wheelkit.failures import as_wheelkit_error


def test_a_tree_that_does_not_fit_is_a_full_disk(tmp_path):
    def full(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    (tmp_path / "from").mkdir()
    (tmp_path / "from/file").touch()
    with pytest.raises(shutil.Error) as raised:
        shutil.copytree(tmp_path / "from", tmp_path / "to", copy_function=full)
    assert as_wheelkit_error(raised.value).message.startswith(f"the disk is full at {tmp_path}/to/file")
