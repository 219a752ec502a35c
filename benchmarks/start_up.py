"""`iclscope --help` beside importing PyTorch, each in a new process.

python benchmarks/start_up.py
"""

import subprocess
import sys
from functools import partial

from race import race

COMMANDS = {"ours": ["-m", "iclscope", "--help"], "peer": ["-c", "import torch"]}

if __name__ == "__main__":
    run = partial(subprocess.run, check=True, capture_output=True)
    entrants = {name: partial(run, [sys.executable, *words]) for name, words in COMMANDS.items()}
    print(race(entrants, 9).row("`iclscope --help`"))
