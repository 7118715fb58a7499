from llm_parity.system.progress import Milestone, Notice, notices_only


def test_a_caller_that_shows_no_progress_is_still_told_what_is_installed(capsys):
    for line in ("Loading", Milestone("[1/2]"), Notice("Installing")):
        notices_only(line)
    assert capsys.readouterr().err == "Installing\n"
