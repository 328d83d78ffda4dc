"""Training: assignment, loss, optimiser, schedule and the loop around them."""
