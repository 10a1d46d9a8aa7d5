"""Small facts about parameters and other tensors."""
