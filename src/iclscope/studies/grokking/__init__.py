"""The studies of Qchohi and Rossi 2026."""
