"""The controller's policy: its density, mode, mean and samples."""
