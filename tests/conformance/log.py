"""A sweep's stored results: lines of JSON, each tied to the source that produced it."""

import hashlib
import json
import time
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path

ROOT = Path(__file__).parents[2]


def source_digest(harness_files):
    """Covers the package, the given checking code, and the versions of torch and JAX."""
    package = (path for name in ("torch2xla", "converters") for path in (ROOT / name).rglob("*.py"))
    digest = hashlib.sha256(" ".join(map(version, ("torch", "jax", "jaxlib"))).encode())
    for path in sorted({path.resolve() for path in (*package, *harness_files)}):
        digest.update(f"\0{path.name}\0".encode() + path.read_bytes())
    return digest.hexdigest()[:16]


@dataclass
class Log:
    folder: Path
    source: str

    def append(self, writer, records):
        """Each writer has a file of its own."""
        stamp = {"source": self.source, "time": time.time()}
        self.folder.mkdir(parents=True, exist_ok=True)
        with (self.folder / f"{writer}.jsonl").open("a") as file:
            file.write("".join(json.dumps(record | stamp) + "\n" for record in records))

    def latest(self, key):
        """{key(record): record}, from every writer. Records of other source are left out."""
        # What follows a file's last newline is still being written.
        files = (path.read_text().split("\n")[:-1] for path in self.folder.glob("*.jsonl"))
        records = [json.loads(line) for lines in files for line in lines]
        ours = [record for record in records if record.get("source") == self.source]
        return {key(record): record for record in sorted(ours, key=lambda record: record["time"])}
