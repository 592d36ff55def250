"""Decides from the ranks' last reports which of them are at fault."""

from collections.abc import Sequence
from dataclasses import dataclass

from megaplato.engine.watchdog.reports import RankStatus
from megaplato.parallel.hosts import Host, named


@dataclass(frozen=True)
class Verdict:
    text: str
    ranks: Sequence[int] = ()  # the ranks at fault, if they are known
    blames_host: bool = False  # whether another host might do better
    can_save: bool = False  # whether all ranks are alive, and between two steps


def judge(
    reports: Sequence[RankStatus], dead: list[int], silent: list[int], hosts: Sequence[Host], coordinator: int
) -> Verdict:
    """Returns the verdict on a job that has stopped making progress.

    `reports` and `hosts` are by rank. A dead rank's connection to the coordinator has closed, and a silent one's has
    not. The causes are tried from the surest to the least sure, since one fault makes all the other ranks wait or fail
    too.
    """
    if dead:
        return Verdict(f"{named(dead, hosts)} died while {reports[dead[0]].activity}.", dead, blames_host=True)
    if silent:
        return _silence(reports, silent, hosts, coordinator)
    if failed := [each.rank for each in reports if each.state == "failed"]:
        first = reports[failed[0]]
        return Verdict(f"{named(failed, hosts)} failed while {first.doing}: {first.failure}", failed, can_save=True)
    if left := [each.rank for each in reports if each.state == "left"]:
        left = [rank for rank in left if reports[rank].failure] or left
        first = reports[left[0]]
        text = f"{named(left, hosts)} left the job while {first.activity}. {first.failure}".strip()
        return Verdict(text, left, blames_host="CUDA error" in first.failure)
    return _standstill(reports, hosts)


def _silence(reports: Sequence[RankStatus], silent: list[int], hosts: Sequence[Host], coordinator: int) -> Verdict:
    here = [rank for rank, host in enumerate(hosts) if host == hosts[coordinator]]
    reached = {host for rank, host in enumerate(hosts) if rank not in silent}
    if reached == {hosts[coordinator]} and len(set(hosts)) > 2:
        text = f"{named(here, hosts)} lost touch with every other host while {reports[coordinator].activity}."
        return Verdict(text, here, blames_host=True)
    cause = "The process is frozen."
    if hosts[silent[0]] not in reached:
        cause = f"That host is frozen or down, or the network between it and {hosts[coordinator].name} is cut."
    text = f"{named(silent, hosts)} fell silent while {reports[silent[0]].activity}. {cause}"
    return Verdict(text, silent, blames_host=True)


def _standstill(reports: Sequence[RankStatus], hosts: Sequence[Host]) -> Verdict:
    """Returns the verdict on a job in which all ranks still report.

    The ranks at fault are those that are furthest behind and wait for no other. If they are a majority, none is blamed.
    """
    last = min(reports, key=lambda each: each.activity_count)
    behind = [each.rank for each in reports if each.busy_in and each.activity_count == last.activity_count]
    if not 0 < len(behind) <= len(reports) / 2:
        return Verdict(
            f"All ranks are alive, but lost touch while {last.activity}. A GPU or the network may have hung."
        )
    first = reports[behind[0]]
    text = f"{named(behind, hosts)} got stuck while {first.activity}, in {first.busy_in}."
    return Verdict(text, behind, blames_host=True)
