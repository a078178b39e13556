"""The Riccati family: LQR, the LQ game, Kalman filters and LQG."""
