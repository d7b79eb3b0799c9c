"""Runs a script in a process of its own, for settings that are fixed once a process has begun."""

import os
import pickle
import subprocess
import sys


def in_new_process(script, given, **environment):
    """The script unpickles `given` from its input, and pickles its result to its output."""
    run = subprocess.run(
        [sys.executable, "-c", script],
        input=pickle.dumps(given),
        stdout=subprocess.PIPE,
        env=os.environ | environment,
        check=True,
    )
    return pickle.loads(run.stdout)
