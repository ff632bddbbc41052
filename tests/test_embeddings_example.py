import re

from tests.test_examples import example


def test_embedding_tables_learn_and_an_unseen_user_is_served_the_last_row(tmp_path):
    printed, scores = example("embeddings_pytorch", tmp_path, "--size", "1MB", needs=["torch"])
    users = int(re.search(r"'user': (\d+)", printed)[1])
    assert scores[-1] > 0.75 and f"has the codes [{users - 1}, " in printed
