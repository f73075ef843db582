from examples import digits


def test_the_demo(capsys):
    assert min(digits.main([])) >= 0.95
    output = capsys.readouterr().out
    assert "PASS" in output and "FAIL" in output and "`wrong_swish`" in output
