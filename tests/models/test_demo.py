import sys

import pytest

pytestmark = [pytest.mark.full, pytest.mark.cuda]


def test_the_demo_puts_the_related_sentences_first(monkeypatch, capsys):
    pytest.importorskip("tokenizers", minversion="1")
    from examples import rank_sentences

    monkeypatch.setattr(sys, "argv", ["rank_sentences.py"])
    rank_sentences.main()
    printed = capsys.readouterr().out
    best = sorted(rank_sentences.SENTENCES, key=printed.index)[:2]
    assert all("learning" in sentence for sentence in best)
    assert "Ran on CUDAExecutionProvider." in printed
