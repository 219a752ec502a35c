"""Reading the files that users write, and writing ours safely."""
