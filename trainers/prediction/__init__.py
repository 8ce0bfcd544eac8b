"""The parts of `mql predict`; its entry point is `trainers.predict`."""
