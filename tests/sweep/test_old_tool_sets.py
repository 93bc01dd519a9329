"""A sweep keeps the tools that it began with, though `default` has grown."""

import json

from support.sweeps import REFUSE, SweepServer, endings, in_turn, write_sweep

from kettle.runs.folder import RunFolder


def test_a_sweep_of_the_first_release_keeps_its_tools_under_either_name(kettle, tmp_path):
    run = tmp_path / "run"
    with SweepServer(in_turn(REFUSE)) as server:

        def sweep(tools=("default",), **keys):
            return kettle("sweep", write_sweep(tmp_path, [server.entry("a")], tools=tools, **keys))

        sweep()
        (log,) = RunFolder(run).logs()
        for path, text in ((run / "run.json", None), (log, log.read_text())):
            first, *rest = text.splitlines() if text else [path.read_text()]
            old = {k: v for k, v in json.loads(first).items() if k != "tool_sets_edition"}
            path.write_text("\n".join([json.dumps(old), *rest, ""]))

        assert 'began with: "popcorn"' in sweep(samples=2).err
        sweep(samples=3, tools=["popcorn"])

    assert ["benchmark_kernel" in json.dumps(each) for each in server.requests] == [1, 0, 0]
    assert len(endings(run)) == 3
    assert {log.started.tool_set for _, log in RunFolder(run).episodes()} == {"popcorn"}
