import sys

from tokencx.cli.terminal import progress_bar


def test_the_bar_shows_a_label_as_text_and_leaves_piped_output_alone(capsys, monkeypatch):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    monkeypatch.setenv("TERM", "xterm")
    with progress_bar("Loading") as show:
        show(1, 2, "photos", "[red]cat[/dog]")
        print("data")
    printed = capsys.readouterr()
    assert "[red]cat[/dog]" in printed.err
    assert printed.out == "data\n"


def test_quick_work_leaves_nothing_in_a_log(capsys, monkeypatch):
    monkeypatch.setattr("tokencx.cli.terminal.LINE_EVERY_S", 1e9)
    with progress_bar("Loading") as show:
        show(1, 2, "photos", "")
    assert capsys.readouterr() == ("", "")
