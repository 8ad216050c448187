"""Stop the containers that have a label. This is a script of its own, so that it runs even if the build is killed.

Arguments: the container engine, the label, and a text that, unless it is empty, means to remove the containers too.
"""

import subprocess
import sys

if __name__ == "__main__":
    engine, label, should_remove = sys.argv[1:]
    list_command = [engine, "ps", "--all", "--quiet", f"--filter=label={label}"]
    containers = subprocess.check_output(list_command, text=True).split()
    if containers:
        subprocess.run([engine, "kill", *containers])  # without this, podman's rm would wait ten seconds
        if should_remove:
            subprocess.run([engine, "rm", "--force", "--volumes", *containers])
