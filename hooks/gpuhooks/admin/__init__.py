"""What an admin runs: the launchers, the packages' scriptlets, `doctor`, `status` and `ps`."""
