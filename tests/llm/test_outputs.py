from halimede.llm.outputs import joined_calls


def test_the_pieces_of_tool_calls_are_joined_by_their_index_and_left_as_they_were():
    pieces = [
        {"index": 0, "id": "a", "name": "add", "arguments": '{"x"'},
        {"index": 0, "arguments": ": 1}"},
        {"index": 1, "id": "b", "name": "stop"},
    ]
    assert joined_calls(pieces) == [
        {"index": 0, "id": "a", "name": "add", "arguments": '{"x": 1}'},
        {"index": 1, "id": "b", "name": "stop", "arguments": ""},
    ]
    assert pieces[0]["arguments"] == '{"x"'
