"""Read facts about the machine, without judging them."""
