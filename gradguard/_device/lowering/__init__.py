"""How the tripwires of one program become a single conditional in its StableHLO.

1. `hoist.py` and `collect.py`: on an accelerator, take the calls to the host out of loops, branches and nested
   functions, as further results. The host then waits for the device only once in a step.
2. `cold_branch.py` emits the conditional that holds those calls.
3. `ordering.py` makes the optimizer's update wait for that conditional, so that no parameter is copied for it.
4. `single_result.py` avoids a crash of XLA's GPU compiler, in a program that returns only one array.
"""
