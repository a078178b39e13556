"""Controllers that plan anew at every step, and apply the first control of each plan."""
