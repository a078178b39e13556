"""Value functions of a game, in closed form."""
