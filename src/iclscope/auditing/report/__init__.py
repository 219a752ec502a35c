"""The words, figures and files of an audit."""
