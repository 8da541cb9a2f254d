import collections
import gc
import itertools
import logging
import sys
import time
import traceback

from .case import Case


def tell_story(ledger):
    for line in ledger.story:
        print(*line)
        if line[0] == "WRONG" and isinstance(line[-1], BaseException):
            traceback.print_exception(line[-1], file=sys.stdout)


def main(first, count):
    logging.disable()
    gc.set_threshold(50_000)  # which saves a tenth of the time
    reached, pairs, seeds = collections.Counter(), set(), collections.defaultdict(list)
    for number, seed in enumerate(range(first, first + count), 1):
        ledger = Case(seed).play()
        reached.update(ledger.reached)
        pairs.update(itertools.combinations(sorted(ledger.reached), 2))
        for complaint in ledger.complaints[:1]:
            seeds[complaint].append(seed)
        if number % 2000 == 0:
            print(f"{number} cases, and these failed: {dict(seeds)}", flush=True)
    if count == 1:
        tell_story(ledger)
    else:
        print(", ".join(f"{name} {times}" for name, times in sorted(reached.items())))
        print(f"{len(pairs)} of {len(reached) * (len(reached) - 1) // 2} pairs of those met")
    for complaint, failed in seeds.items():
        print(f"{len(failed)} x {complaint}: seeds {failed[:8]}")
    failures = sum(map(len, seeds.values()))
    print(f"{failures} of {count} cases failed, in {time.process_time():.0f} CPU-seconds")
    return bool(failures)


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
