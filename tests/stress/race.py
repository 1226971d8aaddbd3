"""Race every verb and control against each other, and account for each job.

    python -m tests.stress.race --jobs 10000000

A seed fixes each round's options and plans, but not its timing: to chase a fault, give the failing
round's seed with `--repeat`.
"""

import argparse
import faulthandler
import gc
import random
import sys
import threading
import time
import traceback
from collections import Counter

from tests.stress.round import Interrupt, Round

ROUND = 2000
HUNG_AFTER = 30


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--jobs", type=int, default=50_000, help="how many accepted jobs")
    parser.add_argument("--seed", type=int, default=random.randrange(10**9))
    parser.add_argument("--repeat", action="store_true", help="use that seed for every round")
    parser.add_argument("--keep-going", action="store_true", help="carry on after a fault")
    args = parser.parse_args()
    print(f"seed {args.seed}, Python {sys.version.split()[0]}{sys.abiflags}", flush=True)
    sys.setswitchinterval(1e-6)
    gc.set_threshold(100)

    def stray(hook):
        if hook.exc_type is not Interrupt:  # which may land in any finalizer
            traceback.print_exception(hook.exc_value)  # now, as the round may hang for it
            game.faults.append(hook.exc_value)

    sys.unraisablehook = threading.excepthook = stray
    ends, rounds, faults, began = Counter(), 0, 0, time.monotonic()
    while ends.total() < args.jobs and (args.keep_going or not faults):
        faulthandler.dump_traceback_later(HUNG_AFTER, exit=True)
        game = Round(args.seed + (0 if args.repeat else rounds), ROUND)
        rounds += 1
        try:
            ends += game.play()
        except Exception:
            faults += 1
            print(
                f"FAULT with seed {game.seed}: {game.options}\n{traceback.format_exc()}", flush=True
            )
        if rounds % 500 == 0:
            print(f"{ends.total():,} jobs", flush=True)
    took = time.monotonic() - began
    print(f"{ends.total():,} jobs in {rounds:,} pools and {took:.0f} s: {dict(ends)}")
    print(f"{faults} faults" if faults else "none lost, doubled or unresolved")
    return bool(faults)


if __name__ == "__main__":
    sys.exit(main())
