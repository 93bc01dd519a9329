"""`nvcc ARGUMENTS`, with its host and device front ends side by side; they are half of its time.

nvcc says what it would run, and this runs just that. Any other plan is left to nvcc itself.
"""

import os
import re
import subprocess
import sys
from pathlib import Path

_PLAN = re.compile(r"\S+ cudafe\+\+ \S+ cicc ptxas fatbinary \S+")
_MODULE_ID = re.compile(r'--module_id_file_name "([\w.]+)"')
_OWN_MODULE_ID = "device.module_id"


def main(nvcc: list[str]) -> int:
    dry = subprocess.run([*nvcc, "--dryrun", "--keep"], capture_output=True, text=True, check=False)
    lines = dry.stderr.splitlines()
    steps = [line[3:] for line in lines if re.match(r"#\$ (?!\w+=)\S", line)]
    tools = " ".join(Path(step.split()[0].strip('"')).name for step in steps)
    is_quiet = dry.returncode == 0 and all(line.startswith("#$ ") for line in lines)
    if not (is_quiet and _PLAN.fullmatch(tools) and (module_id := _MODULE_ID.search(steps[3]))):
        os.execvp(nvcc[0], nvcc)
    os.environ.update(re.findall(r"^#\$ (\w+)=(.*)$", dry.stderr, re.MULTILINE))

    # The host's front end names the module, and the device's would wait for that name.
    naming_itself = steps[3].replace(
        module_id[0], f"--gen_module_id_file --module_id_file_name {_OWN_MODULE_ID}"
    )
    device = subprocess.Popen(
        " && ".join([steps[2], naming_itself, *steps[4:6]]),
        shell=True,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
    )
    if status := subprocess.call(" && ".join(steps[:2]), shell=True):
        return status
    output, _ = device.communicate()
    names = Path(_OWN_MODULE_ID), Path(module_id[1])
    # A file that defines no external name gets a random one.
    if device.returncode == 0 and names[0].read_bytes() != names[1].read_bytes():
        return subprocess.call(" && ".join(steps[2:]), shell=True)
    sys.stdout.buffer.write(output)
    sys.stdout.flush()
    return device.returncode or subprocess.call(steps[6], shell=True)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
