from fuzz import programs


def test_native_code_gives_the_evaluators_answers():
    assert list(programs.run(range(300))) == []
