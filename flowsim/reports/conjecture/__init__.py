"""The report on a network study: runs → run statistics → samples → verdicts, tables, figures."""
