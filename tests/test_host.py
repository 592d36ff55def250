import pytest

from megaplato import host


@pytest.mark.parametrize(
    ("line", "limited"),
    [("0::/slurm/job/task", "slurm/job/memory.max"), ("4:memory:/job/task", "memory/job/memory.limit_in_bytes")],
)
def test_the_limit_of_an_enclosing_control_group_counts(monkeypatch, tmp_path, line, limited):
    monkeypatch.setattr(host, "_ALL_GROUPS", tmp_path)
    monkeypatch.setattr(host, "_OWN_GROUPS", tmp_path / "own")
    (tmp_path / "own").write_text(f"3:cpu:/other\n{line}\n")
    (tmp_path / "memory.max").write_text("max\n")
    assert host.host_memory() > 12345
    (tmp_path / limited).parent.mkdir(parents=True)
    (tmp_path / limited).write_text("12345\n")
    assert host.host_memory() == 12345
