from tests.soak.soak import soak


def test_a_minute_of_trouble_loses_no_request_and_changes_no_token(tiny_model):
    report = soak(tiny_model, warm_up_seconds=20, seconds=40)
    assert report["faults"] == []
    assert all(report["outcomes"][ending] for ending in ("success", "left", "invalid_argument", "overloaded"))
    assert report["engine"]["restarts"] == 2 and report["engine"]["preemptions"] and report["engine"]["cached_tokens"]
