from tests.test_examples import example


def test_the_ratings_example_learns_in_each_of_five_folds(tmp_path):
    printed, scores = example("ratings", tmp_path, "--size", "200kB")
    assert len(scores) == 6  # And their mean.
    assert min(scores) > 0.8
    assert "stars" in printed
