"""Ends a job that has lost a rank, and names that rank.

A collective that times out tells only that somebody did not come, and NCCL's aborts the process. So each rank has a
thread that reports what the rank is doing to two *keepers*: rank 0, and a rank on another host. When a rank dies, or
any rank has stood still for most of parallel.timeout, a keeper works out who is at fault and tells all who can hear.

    reports.py   what a rank says of itself, and how it sees that its threads stand still or wait
    verdicts.py  from the last reports to the ranks at fault
    links.py     the connections
    keeper.py    the server that gathers the reports
    watchdog.py  a rank's thread, which reports and ends the process

No report that is late or missing ends a job by itself, so a poor network disturbs nothing that training survives.
"""
