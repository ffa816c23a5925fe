import re

from halimede.benchmarks.handler import main


def test_both_handlers_run_and_the_ratio_is_against_the_faster_type(tiny_model, capsys):
    main([str(tiny_model), "--tokens", "6", "--requests", "2"])
    report = capsys.readouterr().out
    *plain, ours = map(float, re.findall(r"([\d.]+) tokens/s", report))
    assert len(plain) == 2 and min(*plain, ours) > 0
    assert abs(float(re.search(r"([\d.]+) times", report)[1]) - ours / max(plain)) <= 0.1 + 0.1 * ours / max(plain)
