"""Ends a job that has lost a rank, and names that rank.

A collective that times out tells only that somebody did not come, and NCCL's aborts the process. So each rank has a
thread that reports what the rank is doing to two *coordinators*: rank 0, and a rank on another host. When a rank dies,
or any rank has stood still for most of parallel.timeout, a coordinator works out who is at fault and tells all who can
hear.

    reports.py      a rank's status, and how it detects that its threads are stuck or waiting
    verdicts.py     decides from the last reports which ranks are at fault
    links.py        the connections
    coordinator.py  the server that gathers the reports
    watchdog.py     a rank's thread, which reports and ends the process

No report that is late or missing ends a job by itself, so a poor network disturbs nothing that training survives.
"""
