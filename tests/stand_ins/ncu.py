"""Stands in for ncu: runs the program, and like ncu writes its log only after a clean end."""

import json
import subprocess
import sys
from pathlib import Path

at = sys.argv.index("--log-file")
assert "--clock-control=none" in sys.argv[:at]
log = Path(sys.argv[at + 1])
log.write_text("==PROF== Connected to process 1\n")
program = subprocess.Popen(
    sys.argv[at + 2 :], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
)
print(program.stdout.readline(), end="", flush=True)
lines = ['"ID","Range","Kernel Name","Metric Name","Metric Unit","Metric Value"']
for i, line in enumerate(sys.stdin):
    print(line, end="", file=program.stdin, flush=True)
    print(program.stdout.readline() or sys.exit(1), end="", flush=True)
    request = json.loads(line)
    start = f'"{i}","1  ""<default domain>:{request["label"]}:none"" ","kernel"'
    lines.append(f'{start},"dram__bytes_read.sum","byte","{request["m"] * 1000:,}"')
    lines.append(f'{start},"dram__bytes_write.sum","byte","0"')
log.write_text("\n".join(lines) + "\n")
