"""Score an existing pytest suite. Only `worker/` runs in the suite's own interpreter.

1. `baseline` runs each test twice on the original, for its time, its memory, its lines and its calls.
2. `trials` runs each mutant on the tests that reach its line, starting with fast tests that are likely to
   kill it. A test is skipped if the mutant changes none of the binaries that the test launches.
3. `search` runs each survivor on variations of the recorded calls, until one is a witness. `variation` makes
   those, with `related` for integers that refer to other arguments and `ratios` for sizes that do.
   `gaps` adds calls for the survivors that those miss, with `other_values` and `guesses`, and calls of
   functions that no test calls, with `siblings`, `borrowing`, `sibling_pool` and `rewrite_check`.
4. `reduction` undoes those changes of each witness that its fault does not need.
5. `fast_tier` picks the fastest tests that keep every kill.

Steps 2 and 3 take one piece of the files at a time (`selection`), and every answer goes to the `journal`.

Workers live long, and swap a mutant's code into objects that the suite has imported. So a kill needs proof:

- The test must fail on the mutant, pass on the original, and fail on the mutant again. That rules out
  flakiness, and damage left by an earlier mutant.
- A crash or a hang must happen again in a new worker. The limit is 20 times the test's time, at least 10 s.
- Uninitialised tensors hold zeros, or they might hold an earlier right answer.
- Seeds, PyTorch's defaults, caches and fixtures are reset before each test. A test that passes only once in a
  process gets a new worker for each run.
- An autotuner starts cold, makes two trials, and takes the first config that fits.
- A test that runs out of memory is tried again alone, and running out never counts as a kill.

A varied call is dropped if the original refuses it, gives NaN, reads outside its tensors or is too sensitive
to rounding. A witness must exceed the oracle's allowance in the same elements, five times in a row. Whether
a test catches an out-of-bounds access depends on what lies beside the tensor, so such a kill may not repeat
in another audit.
"""
