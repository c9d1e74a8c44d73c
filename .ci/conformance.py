"""Runs the conformance cases that conformance.txt lists: `python conformance.py CONFORMANCE_FOLDER`."""

import json
import subprocess
import sys
import tempfile
from pathlib import Path


def main():
    folder, surprises = Path(sys.argv[1]).resolve(), []
    lines = Path(__file__).with_suffix(".txt").read_text().splitlines()
    for device, engine, *patterns in (line.split() for line in lines if not line.startswith("#")):
        print(f"{' '.join(patterns)} on {device}, {engine}", flush=True)
        found = [sorted((folder / "cases").glob(pattern)) for pattern in patterns]
        surprises += [f"there is no case {pattern}" for pattern, paths in zip(patterns, found) if not paths]
        cases = [path for paths in found for path in paths]
        with tempfile.NamedTemporaryFile() as report:
            options = ["--device", device, "--engine", engine, "--report", report.name, "--at-least", "0"]
            subprocess.run([sys.executable, "-B", folder / "check.py", *cases, *options], check=True)
            results = json.loads(Path(report.name).read_text())
        for path, failure in results.items():
            name = Path(path).relative_to(folder / "cases").as_posix()
            if failure:
                surprises.append(f"{name} on {device}, {engine}: {failure}")
    sys.exit("\n".join(surprises) or None)


if __name__ == "__main__":
    main()
