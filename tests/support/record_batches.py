"""Runs a training script, and writes each epoch's labels and image checksums to FOLDER/RANK.jsonl.

Usage: record_batches.py FOLDER SCRIPT [ARGUMENT ...]
"""

import json
import os
import runpy
import sys
from pathlib import Path

import dalivision

folder, sys.argv = Path(sys.argv[1]), sys.argv[2:]
iterate = dalivision.DataLoader.__iter__


def recording(loader):
    seen = []
    for images, labels in iterate(loader):
        seen += zip(labels.tolist(), images.double().flatten(1).sum(1).tolist(), strict=True)
        yield images, labels
    with open(folder / f"{os.environ['RANK']}.jsonl", "a") as file:
        print(json.dumps(seen), file=file)


dalivision.DataLoader.__iter__ = recording
runpy.run_path(sys.argv[0], run_name="__main__")
