"""Stop the containers that have a label, and remove them if the last argument is not empty. It is never imported.

It is a program of its own, so that it also runs after the build was killed.
"""

import subprocess
import sys

if __name__ == "__main__":
    engine, label, removes = sys.argv[1:]
    ask = [engine, "ps", "--all", "--quiet", f"--filter=label={label}"]
    containers = subprocess.check_output(ask, text=True).split()
    if containers:
        subprocess.run([engine, "kill", *containers])  # or podman's rm would first wait ten seconds
    if containers and removes:
        subprocess.run([engine, "rm", "--force", "--volumes", *containers])
