import os
import random

from latentprog.labeling.mirror import Mirror, remove
from tests.labeling.toy import write_tree


def contents(folder):
    return {
        path.relative_to(folder): (
            path.lstat().st_mode,
            path.readlink() if path.is_symlink() else path.is_file() and path.read_bytes(),
        )
        for path in folder.rglob("*")
    }


def disturb(rng, copy, outside):
    path = rng.choice([copy / "new", *sorted(copy.rglob("*"))])
    action = rng.choice(["forge", "remove", "chmod", "rename", "link", "folder"])
    if action == "forge" and path.is_file() and not path.is_symlink():
        old = path.stat()
        path.write_bytes(b"?" * old.st_size)
        os.utime(path, ns=(old.st_atime_ns, old.st_mtime_ns))
    elif action == "chmod" and path.exists() and not path.is_symlink():
        path.chmod(0o700)
    elif action == "rename" and path.exists():
        path.rename(path.with_name(f"moved{rng.random()}"))
    else:
        remove(path)
        if action == "link":
            path.symlink_to(outside)
        elif action == "folder":
            (path / "inner").mkdir(parents=True)


def test_any_disturbance_is_undone_and_no_link_is_followed(tmp_path):
    files = {f"{folder}/{name}": folder + name for folder in ("a", "a/b", "c") for name in "xyz"}
    original, copy = write_tree(tmp_path / "original", files), tmp_path / "copy"
    (original / "link").symlink_to("a/x")
    outside = write_tree(tmp_path / "outside", {"x": "mine"})
    untouched = contents(outside)
    mirror, rng = Mirror(original, copy), random.Random(0)
    for _ in range(150):
        mirror.restore()
        assert contents(copy) == contents(original)
        for _ in range(3):
            disturb(rng, copy, outside)
    assert contents(outside) == untouched


def test_a_locked_folder_is_removed(tmp_path):
    write_tree(tmp_path, {"a/b/c": ""})
    (tmp_path / "a/b").chmod(0)
    remove(tmp_path / "a")
    assert not list(tmp_path.iterdir())
