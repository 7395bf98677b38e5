"""Runs `train` with timers, and prints their values as JSON.

The first argument is the step after which to exit, or 0 to finish training. The rest are passed to `train`.
"""

import collections
import json
import os
import runpy
import sys
import time

from asthma_tf import runtime


def main(last_step: int) -> None:
    runtime.load_tensorflow()
    import tensorflow as tf

    from asthma_tf.training.trainer import EpochCallback

    timings = collections.defaultdict(list)
    iterator_class = type(iter(tf.data.Dataset.range(1)))
    get_next_batch = iterator_class.get_next_as_optional
    on_batch_begin, on_batch_end = EpochCallback.on_train_batch_begin, EpochCallback.on_train_batch_end

    def print_and_exit() -> None:
        print(json.dumps(timings), flush=True)
        os._exit(0)

    def time_next_batch(iterator: object) -> object:
        start_time = time.perf_counter()
        batch = get_next_batch(iterator)
        timings["input_wait_seconds"].append(time.perf_counter() - start_time)
        return batch

    def record_step_start(*args: object, **kwargs: object) -> None:
        timings["step_starts"].append(time.perf_counter())
        on_batch_begin(*args, **kwargs)

    def record_step_end(*args: object, **kwargs: object) -> None:
        on_batch_end(*args, **kwargs)
        timings["step_ends"].append(time.perf_counter())
        if len(timings["step_ends"]) == last_step:
            print_and_exit()

    iterator_class.get_next_as_optional = time_next_batch
    EpochCallback.on_train_batch_begin, EpochCallback.on_train_batch_end = record_step_start, record_step_end
    runpy.run_module("asthma_tf.train", run_name="__main__")
    print_and_exit()


if __name__ == "__main__":
    main(int(sys.argv.pop(1)))
