"""The audit of a few-shot prompt and its trained rivals, and labelling rows with the winner."""
