"""Linear functions modulo p, learned in context: z = (a·x + b·y) mod p."""
