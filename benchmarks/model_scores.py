"""Stores benchmark scores in a model's card."""

from rtfuse.formats.model_card import read_card, write_card


def add_scores(directory, dataset_name, scores):
    """Add `scores` on the dataset `dataset_name` to the card in `directory`."""
    card = read_card(directory)
    rounded = {metric: round(value, 4) for metric, value in scores.items()}
    write_card(directory, card.model_copy(update={"scores": {**card.scores, dataset_name: rounded}}))
