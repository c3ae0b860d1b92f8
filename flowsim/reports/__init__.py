"""Reports on a study: tables, figures and a summary, with a subpackage for each experiment."""
