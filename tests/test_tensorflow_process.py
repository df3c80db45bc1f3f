from helpers import ROOT, python


def test_tensorflow_tests_pass_in_their_own_process():
    result = python(
        "-m", "pytest", "--tensorflow", "-p", "no:cacheprovider", cwd=ROOT, timeout=1800
    )
    assert result.returncode == 0, result.stdout + result.stderr
