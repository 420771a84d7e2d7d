"""The folders that earlier commits stored, and what those commits made of them. fixtures/make.py says how."""

import io
import json
import lzma
import tarfile
from functools import cache
from pathlib import Path

from tiny_runs import ROOT

FIXTURES = ROOT / "tests" / "fixtures"
COMMITS = ("811d687", "8c4c1f0")
RECORDED = {commit: json.loads((FIXTURES / f"{commit}.json").read_text()) for commit in COMMITS}


@cache
def files_of(commit):
    with tarfile.open(fileobj=io.BytesIO(lzma.decompress((FIXTURES / f"{commit}.tar.xz").read_bytes()))) as archive:
        return {Path(file.name): archive.extractfile(file).read() for file in archive if file.isfile()}


def unpack(commit, part, target):
    for path, data in files_of(commit).items():
        if path.is_relative_to(Path(commit, part)):
            copy = target / path.relative_to(Path(commit, part))
            copy.parent.mkdir(parents=True, exist_ok=True)
            copy.write_bytes(data)
    return target
