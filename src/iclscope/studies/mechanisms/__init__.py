"""What is inside the models of the three papers, beside what Bayes' rule would have there."""
