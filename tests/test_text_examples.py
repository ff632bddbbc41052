"""The examples on text, run small as programs."""

from tests.test_examples import example

NEEDS = ["torch", "tokenizers"]


def test_the_classifier_tells_eight_topics_apart(tmp_path):
    _, scores = example("text_classification_pytorch", tmp_path, "--size", "100kB", needs=NEEDS)
    assert scores[-1] > 0.8


def test_the_language_model_predicts_one_token_of_hundreds(tmp_path):
    _, scores = example("language_model_pytorch", tmp_path, "--size", "100kB", needs=NEEDS)
    assert scores[-1] > 0.2
