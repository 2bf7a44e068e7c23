"""Letting a NaN pass if the program itself throws it away, for the checks that `gradguard run` adds unasked.

`fault_filter` holds back each fault, `choices` judges by a call's results whether its NaN was thrown away, and
`failure_tracker` decides when failures have gone on for too long.
"""
