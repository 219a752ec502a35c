"""The figures of a run, sized for the text width of a paper: a module for each kind of run."""
